"""Tiny random checkpoints, and a NumPy model of them that shares no code with kpad."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

_BASE = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1400,
    "rms_norm_eps": 1e-5,
    "hidden_act": "silu",
    "eos_token_id": 257,
}
CONFIGS = {
    "llama31": {
        **_BASE,
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "tie_word_embeddings": True,
        "head_dim": 32,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "llama2": {
        **_BASE,
        "model_type": "llama",
        "num_key_value_heads": 4,
        "head_dim": 10,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "mistral": {**_BASE, "model_type": "mistral", "num_key_value_heads": 1, "sliding_window": 150},
    "qwen2": {
        **_BASE,
        "model_type": "qwen2",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 1,
    },
}
STORED_AS = {"llama2": np.float16, "qwen2": np.float32}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
BOS, EOS, TOOL = 256, 257, 258


def head_size(config):
    return config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])


def tensor_shapes(config):
    width, mlp = config["hidden_size"], config["intermediate_size"]
    q, kv = (config[f"num_{n}_heads"] * head_size(config) for n in ("attention", "key_value"))
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width)}
    shapes["model.norm.weight"] = (width,)
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    biased = config.get("attention_bias")
    qkv_biased = biased or config["model_type"] == "qwen2"
    for layer in range(config["num_hidden_layers"]):
        for name, shape, bias in [
            ("input_layernorm", (width,), False),
            ("post_attention_layernorm", (width,), False),
            ("self_attn.q_proj", (q, width), qkv_biased),
            ("self_attn.k_proj", (kv, width), qkv_biased),
            ("self_attn.v_proj", (kv, width), qkv_biased),
            ("self_attn.o_proj", (width, q), biased),
            ("mlp.gate_proj", (mlp, width), config.get("mlp_bias")),
            ("mlp.up_proj", (mlp, width), config.get("mlp_bias")),
            ("mlp.down_proj", (width, mlp), config.get("mlp_bias")),
        ]:
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    return shapes


def random_weights(name):
    random, weights = np.random.default_rng(0), {}
    for key, shape in tensor_shapes(CONFIGS[name]).items():
        values = random.normal(size=shape) * (1.5 * shape[1] ** -0.5 if shape[1:] else 0.3)
        weights[key] = (values + ("norm" in key)).astype(STORED_AS.get(name, ml_dtypes.bfloat16))
    return weights


def write_checkpoint(folder: Path, name, shards=1):
    folder.mkdir(parents=True, exist_ok=True)
    weights = random_weights(name)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    write_tokenizer(folder)
    if shards == 1:
        save_file(weights, folder / "model.safetensors")
        return folder
    places = {key: f"model-{n % shards}.safetensors" for n, key in enumerate(weights)}
    for file in set(places.values()):
        save_file({key: weights[key] for key in weights if places[key] == file}, folder / file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_tokenizer(folder: Path):
    """Token n is byte n, and three special tokens follow."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(n if n in visible else 256 + hidden.index(n)): n for n in range(256)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": n, "content": content, "special": True, **flags}
            for n, content in [(BOS, "<s>"), (EOS, "</s>"), (TOOL, "<tool>")]
        ],
        "pre_tokenizer": level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def reference_logits(name, tokens, weights=None, **changes):
    """In f64, over the whole sequence at once, with no cache. `changes` alter the config."""
    config = {**CONFIGS[name], **changes}
    weights = weights or random_weights(name)
    weights = {key: value.astype(np.float64) for key, value in weights.items()}
    size, count = head_size(config), len(tokens)
    turns = np.exp(1j * np.outer(np.arange(count), _frequencies(config)))
    distance = np.subtract.outer(np.arange(count), np.arange(count))

    def norm(x, key):
        scale = np.sqrt(np.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"])
        return x / scale * weights[f"{key}.weight"]

    def linear(x, key):
        return x @ weights[f"{key}.weight"].T + weights.get(f"{key}.bias", 0)

    def rotated(x):
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([pairs.real, pairs.imag], -1)

    x = weights["model.embed_tokens.weight"][tokens]
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        normed = norm(x, f"{at}.input_layernorm")
        q, k, v = (
            linear(normed, f"{at}.self_attn.{part}_proj").reshape(count, -1, size).swapaxes(0, 1)
            for part in "qkv"
        )
        k, v = (np.repeat(part, len(q) // len(part), 0) for part in (k, v))
        slides = layer >= config.get("max_window_layers", 0)
        window = (slides and config.get("sliding_window")) or count
        odds = np.exp(rotated(q) @ rotated(k).swapaxes(1, 2) / np.sqrt(size))
        odds *= (distance >= 0) & (distance < window)
        mixed = (odds @ v / odds.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(count, -1)
        x = x + linear(mixed, f"{at}.self_attn.o_proj")
        normed = norm(x, f"{at}.post_attention_layernorm")
        gate, up = linear(normed, f"{at}.mlp.gate_proj"), linear(normed, f"{at}.mlp.up_proj")
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{at}.mlp.down_proj")
    head = "model.embed_tokens" if config.get("tie_word_embeddings") else "lm_head"
    return linear(norm(x, "model.norm"), head)


def _frequencies(config):
    size, scaling = head_size(config), config.get("rope_scaling") or {}
    base = config.get("rope_parameters", config).get("rope_theta", 10000.0)
    frequencies = base ** (-np.arange(0, size, 2) / size)
    if scaling.get("rope_type") != "llama3":
        return frequencies / scaling.get("factor", 1)
    waves = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    limits = [scaling["low_freq_factor"], scaling["high_freq_factor"]]
    return frequencies * np.interp(waves, limits, [1 / scaling["factor"], 1])
