"""Tokens, text and logits against those of transformers."""

import dataclasses
import enum
import json
import random

import numpy as np
import onnx_ir
import pytest
from llm.tiny_checkpoints import CONFIGS, random_weights, write_checkpoint, write_tokenizer
from safetensors.numpy import save_file

import kpad.llm
from kpad.llm.chat import find_template
from kpad.llm.checkpoint import Checkpoint
from kpad.llm.config import read_config
from kpad.llm.graph import build_graph
from kpad.llm.messages import as_messages
from kpad.llm.tensors import Tensors
from kpad.llm.text import stream_text
from kpad.llm.tokenizer import Tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from llm.random_tokenizers import random_text, write_random_tokenizer  # noqa: E402

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def chat_tokens(folder, messages):
    """kpad's and transformers'."""
    checkpoint = Checkpoint(folder)
    ours = find_template(checkpoint, Tokenizer(checkpoint))(as_messages(messages))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    return ours, theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def compare_tokenizers(model, rng, rounds=6):
    checkpoint = Checkpoint(model)
    ours, theirs = Tokenizer(checkpoint), transformers.AutoTokenizer.from_pretrained(model)
    template = find_template(checkpoint, ours)
    assert ours.added == theirs.get_added_vocab()
    assert ours.roles == theirs.special_tokens_map
    for _ in range(rounds):
        text = random_text(rng)
        tokens = theirs(text)["input_ids"]
        assert ours.encode(text, add_special_tokens=True) == tokens, text

        for _ in range(rng.randrange(4)):  # stray bytes, and ids past the vocabulary
            tokens.insert(rng.randrange(len(tokens) + 1), rng.randrange(len(theirs) + 9))
        decoded = theirs.decode(tokens, skip_special_tokens=True)
        assert "".join(stream_text(ours, tokens)) == decoded, tokens

        if template is None:
            assert theirs.chat_template is None
            continue
        messages = [{"role": role, "content": random_text(rng)} for role in ("system", "user")]
        try:
            expected = theirs.apply_chat_template(messages, add_generation_prompt=True)
        except ValueError as refusal:
            assert "sanitize" in str(refusal)
            with pytest.raises(kpad.Error, match="no other way to spell it"):
                template(messages)
        else:
            assert template(messages) == expected["input_ids"], messages


@pytest.mark.parametrize("seed", range(100))
def test_random_tokenizer_files(tmp_path, seed):
    rng = random.Random(seed)
    compare_tokenizers(write_random_tokenizer(tmp_path / "model", rng), rng)


def test_mistrals_corrected_pattern(tmp_path):
    write_tokenizer(tmp_path)
    description = json.loads((tmp_path / "tokenizer.json").read_text())
    description["model"]["vocab"] |= {f"unused{n}": n for n in range(256, 100_100)} | {
        "aB": 100_100
    }
    description |= {"added_tokens": [], "post_processor": None}
    description["model"]["merges"] = [["a", "B"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    for fixed, count in [(False, 1), (True, 2)]:
        settings = {"chat_template": "aB", "fix_mistral_regex": fixed}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        ours, theirs = chat_tokens(tmp_path, [{"role": "user", "content": ""}])
        assert ours == theirs and len(ours) == count


class Role(str, enum.Enum):  # noqa: UP042 (unlike a StrEnum, it prints its name)
    USER = "user"


@dataclasses.dataclass
class Message:
    role: str
    content: str | None = None


MESSAGES = [
    {"role": Role.USER, "content": "é<", "name": None, "count": np.int64(3), "image": np.ones(2)},
    {"role": "assistant", "content": None, "tool_calls": [{"id": None}], "reasoning": "hm"},
    {"role": "assistant", "content": "a", "tool_calls": None, "thinking": "so"},
    Message("tool"),
]


@pytest.mark.parametrize(
    "body",
    [
        "{{ m }}",
        "{{ m.role }}:{{ m.content }}:{{ 'tool_calls' in m }}:{{ m.reasoning_content }}",
        "{{ m | tojson(indent=1, sort_keys=true) }}{{ m | tojson(true) }}",
        "{% set x = 1 %}\n  {%- generation -%}\n {% set x = 2 %}{% endgeneration %}\n{{ x }}",
        "{{ dict.fromkeys(m) }}{{ namespace(a=loop.index).a }}{{ strftime_now('%Y') | length }}",
    ],
)
def test_templates_and_messages(tmp_path, body):
    write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama2"]))
    (tmp_path / "tokenizer_config.json").write_text("{}")
    template = "{% for m in messages %}" + body + "{% endfor %}\n"
    (tmp_path / "chat_template.jinja").write_text(template)
    ours, theirs = chat_tokens(tmp_path, MESSAGES)
    assert bytes(ours) == bytes(theirs)


def distinct_head(weights, config):
    weights[HEAD] = weights[EMBEDDINGS].copy()
    weights[HEAD][-1] *= -1


def equal_head_and_no_prefixes(weights, config):
    config["architectures"] = ["LlamaModel"]
    head = weights[EMBEDDINGS].astype(np.float32)
    for key in list(weights):
        weights[key.removeprefix("model.")] = weights.pop(key)
    weights[HEAD] = head


def head_alone_and_settings_elsewhere(weights, config):
    weights[HEAD] = weights.pop(EMBEDDINGS)
    del config["max_position_embeddings"], config["rms_norm_eps"]
    config |= {"original_max_position_embeddings": 32, "transformers_weights": "own.safetensors"}


@pytest.mark.parametrize(
    ("name", "change", "tables"),
    [
        ("llama31", distinct_head, 2),
        ("llama31", equal_head_and_no_prefixes, 1),
        ("llama31", head_alone_and_settings_elsewhere, 1),
        ("llama2", None, 2),
        ("mistral", None, 2),
        ("qwen2", None, 2),
    ],
)
def test_logits(tmp_path, folder_of, name, change, tables):
    folder = folder_of(name)
    if change:
        folder = write_checkpoint(tmp_path, name)
        weights, config = random_weights(name), CONFIGS[name] | {"num_hidden_layers": 1}
        change(weights, config)
        (folder / "model.safetensors").unlink()
        save_file(weights, folder / config.get("transformers_weights", "model.safetensors"))
        (folder / "config.json").write_text(json.dumps(config))
    tokens = np.random.default_rng(0).integers(0, 272, 60).tolist()
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = network(torch.tensor([tokens])).logits[0].detach().numpy()
    np.testing.assert_allclose(kpad.llm.load(folder, 1).logits(tokens), expected, atol=2e-4)

    checkpoint = Checkpoint(folder)
    config = read_config(checkpoint.settings("config.json"))
    model = build_graph(config, Tensors("", checkpoint.weight_files()), onnx_ir.DataType.FLOAT)
    assert len({EMBEDDINGS, HEAD} & set(model.graph.initializers)) == tables
