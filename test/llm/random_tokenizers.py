"""Seeded tokenizer files, which disagree with each other in the ways that published ones do."""

import functools
import json
import random

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

WORDS = ["the", "hello", "there", "user", "assistant", "it's", "n't", "'s", "2024", "é", "e\u0301"]
SIGNS = [" ", " ", " ", "  ", "\n", "\n\n", " .", " ,", " ' ", "<", ">", "|", "日本", "😀", "7"]
MARKERS = [
    "<s>",
    "</s>",
    "<unk>",
    "<|turn|>",
    "<|endoftext|>",
    "<pad>",
    "<think>",
    "[TOOL]",
    "\t\t",
]
CLASSES = [
    *["LlamaTokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast", "TokenizersBackend"],
    *["GPT2Tokenizer", "GPTNeoXTokenizerFast", "Qwen2Tokenizer", None, "CodeLlamaTokenizer"],
]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{{ pad_token }}{{ image_token }}{{ unk_token }}<|turn|> assistant<think>",
    "{% for m in messages %}[TOOL] {% generation %}{{ m.content | trim }}{% endgeneration %}"
    " {{ '</s>' }}{{ m.content.split('s')[0] }}{% endfor %}",
]


def random_text(rng):
    return "".join(rng.choices(WORDS + SIGNS + MARKERS, k=rng.randrange(1, 12)))


@functools.cache
def trained(kind):
    """`kind` is "sentencepiece", "bytes" or "words"."""
    rng = random.Random(0)
    corpus = ["".join(rng.choices(WORDS + SIGNS[:-3], k=20)) for _ in range(200)]
    if kind == "words":
        vocabulary = {word: n for n, word in enumerate(["<unk>", *WORDS, *".,'<>|s/"])}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        return tokenizer.to_str()
    if kind == "bytes":
        tokenizer = Tokenizer(models.BPE())
        steps = [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True, unk_token="<unk>"))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        options = {"special_tokens": [*MARKERS[:3], *(f"<0x{n:02X}>" for n in range(256))]}
        corpus = [line.replace("\n", "") for line in corpus]
    trainer = trainers.BpeTrainer(vocab_size=330, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer.to_str()


def write_random_tokenizer(folder, rng):
    def maybe(share=0.5):
        return rng.random() < share

    def flagged(content, **more):
        flags = {name: maybe(0.15) for name in ("single_word", "lstrip", "rstrip", "normalized")}
        return {"content": content, **flags, **more}

    def some_markers():
        return rng.sample(MARKERS, rng.randrange(5))

    def roles(**more):
        names = ["bos_token", "eos_token", "unk_token", "pad_token", "image_token"]
        forms = [lambda text: text, lambda text: flagged(text, **more), lambda _: None]
        return {
            name: rng.choices(forms, [4, 2, 1])[0](rng.choice(MARKERS[:-1]))
            for name in names
            if maybe()
        }

    kind = rng.choice(["sentencepiece", "sentencepiece", "bytes", "bytes", "words"])
    description = json.loads(trained(kind))
    ids = dict(description["model"]["vocab"])

    def id_of(text):
        return ids.setdefault(text, len(ids))

    in_file = [flagged(text, id=id_of(text), special=maybe(0.7)) for text in some_markers()]
    description["added_tokens"] = sorted(in_file, key=lambda token: token["id"])
    if maybe():
        text = {"Sequence": {"id": "A", "type_id": 0}}
        description["post_processor"] = {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        }
    if maybe(0.1):
        cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
        description["truncation"] = cut

    settings = {"chat_template": rng.choice(TEMPLATES), **roles(__type="AddedToken")}
    classes = {"sentencepiece": CLASSES, "bytes": CLASSES[:-1], "words": CLASSES[2:4]}[kind]
    if declared := rng.choice(classes):
        settings["tokenizer_class"] = declared
    switches = "legacy add_prefix_space add_bos_token add_eos_token sanitize_control_tokens"
    settings |= {name: maybe() for name in switches.split() if maybe(0.7)}
    settings |= {"split_special_tokens": maybe(0.05), "clean_up_tokenization_spaces": maybe()}
    if maybe(0.2):
        settings["chat_control_tokens"] = some_markers()
    if maybe(0.3):
        settings["additional_special_tokens"] = some_markers()
    if maybe(0.3):
        settings["extra_special_tokens"] = rng.choice([{}, {"boi_token": "<pad>"}, some_markers()])
    if maybe():
        listed = {str(id_of(text)): flagged(text, special=maybe(0.7)) for text in some_markers()}
        settings["added_tokens_decoder"] = listed
    family = rng.choice(["llama", "llama", "llama", "mistral", "qwen2"][: 4 + (kind != "words")])
    files = {
        "config.json": {"model_type": family},
        "tokenizer.json": description,
        "tokenizer_config.json": settings,
    }
    if maybe():
        more = {"additional_special_tokens": some_markers()} if maybe() else {}
        files["special_tokens_map.json"] = roles() | more
    if maybe(0.3):
        files["added_tokens.json"] = {text: id_of(text) for text in some_markers()}
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
