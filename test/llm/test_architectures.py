"""Tiny random checkpoints that transformers has saved, against its own logits."""

import json

import numpy as np
import pytest
from llm.tiny_checkpoints import write_tokenizer
from onnx_ir import DataType

import kpad.llm
from kpad.llm.batch import step_together
from kpad.llm.checkpoint import Checkpoint
from kpad.llm.config import read_config
from kpad.llm.graph import build_graph
from kpad.llm.rounding.forward import Forward
from kpad.llm.rounding.workers import start_workers
from kpad.llm.settings import Settings
from kpad.llm.tensors import Tensors, table_names

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ORIGINAL = "original_max_position_embeddings"
TOKENS = np.random.default_rng(1).integers(0, 256, 70).tolist()
SMALL = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 257),
}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32}
LONGROPE = {"type": "longrope", "short_factor": [1, 1, 1.5, 2, 2, 3], "long_factor": [*range(2, 8)]}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
MODELS = {
    "qwen3": {**WINDOW, "max_window_layers": 1, "head_dim": 32, "rope_scaling": YARN},
    "smollm3": {"no_rope_layer_interval": 2, **WINDOW},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 9,
        "sliding_window_pattern": 2,
        "final_logit_softcapping": 5.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {
        "num_hidden_layers": 1,
        "sliding_window": 40,
        "partial_rotary_factor": 0.75,
        "rope_scaling": LONGROPE,
        ORIGINAL: 32,
    },
    "mixtral": {"num_hidden_layers": 1, "num_local_experts": 3, "sliding_window": 9},
    "qwen3_moe": {
        "num_experts": 20,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "mlp_only_layers": [1],
    },
}


def their_config(kind, settings):
    return transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(SMALL | settings)))


def saved(folder, config, **options):
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in network.named_parameters():
        is_scale = "norm" in name and "gemma" not in config.model_type
        spread = 1.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.3
        weight.copy_(torch.randn_like(weight) * spread + is_scale)
    network.save_pretrained(folder, **options)
    write_tokenizer(folder)
    return lambda tokens: network(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize("kind", MODELS)
def test_prefill_and_decode(tmp_path, kind):
    logits_of = saved(tmp_path, their_config(kind, MODELS[kind]))
    model = kpad.llm.load(tmp_path, 3)
    np.testing.assert_allclose(model.logits(TOKENS), logits_of(TOKENS), atol=1e-3)
    decoder = model._decoder(2)
    for end in (1, 2, 12, 13, 31, 32, 33, 34, 69, 70):
        logits = decoder.feed(TOKENS[decoder.length : end])
        np.testing.assert_allclose(logits, logits_of(TOKENS[:end])[-1], atol=1e-3)

    prompts = [TOKENS[n : 2 * n + 2] for n in range(7)]
    decoders = [model._decoder(2) for _ in prompts]
    for decoder, prompt in zip(decoders, prompts, strict=True):
        decoder.feed(prompt[:-1])
    together = step_together(decoders, [prompt[-1] for prompt in prompts])
    np.testing.assert_allclose(together, [logits_of(p)[-1] for p in prompts], atol=1e-3)

    expected = TOKENS[:29]  # the reply crosses the ropes' original length
    while len(expected) < 37 and (token := int(logits_of(expected)[-1].argmax())) != 257:
        expected.append(token)
    reply = model.stream(TOKENS[:29], max_tokens=len(expected) - 29)
    list(reply)
    assert reply.tokens == expected[29:]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_scaling": YARN | {"attention_factor": 1.5, "truncate": False}}),
        ("qwen2", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 2}}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2.0}, "rope_theta": 100.0}),
        ("phi3", MODELS["phi3"] | {"rope_scaling": LONGROPE | {"type": "su", "factor": 9.0}}),
        ("smollm3", {}),
        ("mixtral", {}),
        ("gemma3_text", MODELS["gemma3_text"] | {"rope_local_base_freq": 50.0}),
    ],
)
def test_ropes_as_older_configs_spell_them(kind, settings):
    ours = read_config(Settings("", {"model_type": kind, **SMALL, **settings}))
    config = their_config(kind, settings)
    rope, positions = transformers.AutoModel.from_config(config).rotary_emb, np.arange(70)
    for number, own in enumerate(ours.distinct_ropes):
        layer_type = config.layer_types[number : number + 1] if kind == "gemma3_text" else []
        cos, sin = rope(torch.zeros(1), torch.tensor(positions)[None], *layer_type)
        rows, half = ours.rotations(positions, 70)[:, 2 * number :], len(own.frequencies)
        np.testing.assert_allclose(rows[:, 0, : 2 * half], cos[0], atol=2e-5)
        np.testing.assert_allclose(rows[:, 1, half : 2 * half], sin[0, :, half:], atol=2e-5)


def graph_of(folder):
    checkpoint = Checkpoint(folder)
    config = read_config(checkpoint.settings("config.json"))
    return build_graph(config, Tensors("", checkpoint.weight_files()), DataType.FLOAT).graph


def assert_same_model(folder, other):
    """Saves a compile, where the test of logits has the other spelling."""
    graphs = graph_of(folder), graph_of(other)
    for ours, theirs in zip(*graphs, strict=True):
        assert ours.op_type == theirs.op_type
    for ours, theirs in zip(*(graph.initializers.values() for graph in graphs), strict=True):
        np.testing.assert_array_equal(ours.const_value.numpy(), theirs.const_value.numpy())


def test_the_text_part_of_a_gemma_that_reads_images(tmp_path):
    text = their_config("gemma3_text", MODELS["gemma3_text"] | {"final_logit_softcapping": None})
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    vision |= {"num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.save_pretrained(tmp_path / "whole")
    part = transformers.AutoModelForCausalLM.from_config(text)
    part.model.load_state_dict(whole.model.language_model.state_dict())
    part.save_pretrained(tmp_path / "part")
    assert_same_model(tmp_path / "whole", tmp_path / "part")


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_as_one_tensor(tmp_path, kind):
    config = their_config(kind, MODELS[kind])
    saved(tmp_path / "apart", config)
    saved(tmp_path / "merged", config, save_original_format=False)
    assert b"gate_up_proj" in (tmp_path / "merged" / "model.safetensors").read_bytes()
    assert_same_model(tmp_path / "apart", tmp_path / "merged")


@pytest.mark.parametrize("kind", MODELS)
def test_the_numpy_pass_that_rounds_to_int4_gives_each_passage_its_logits(tmp_path, kind):
    theirs = their_config(kind, MODELS[kind])
    logits_of = saved(tmp_path, theirs, save_original_format=kind != "qwen3_moe")
    checkpoint, passages = Checkpoint(tmp_path), [TOKENS * 2, TOKENS[5:25]]
    tensors = checkpoint.tensors(config := read_config(checkpoint.settings("config.json")))

    def unrounded(matrices, rows):
        return np.concatenate([*matrices.values()])

    with start_workers(2) as workers:
        *_, x = Forward(config, tensors, passages, workers, unrounded).layers()
    x *= (np.mean(x * x, axis=1, keepdims=True) + config.epsilon) ** -0.5
    x *= tensors.read("model.norm.weight") + config.norms_add_one
    logits = x @ tensors.read(table_names(config, tensors)[1]).T
    if cap := config.logit_cap:
        logits = np.tanh(logits / cap) * cap
    np.testing.assert_allclose(logits, np.vstack([*map(logits_of, passages)]), atol=1e-3)


def test_experts_are_rounded_and_their_router_is_not(tmp_path):
    expected = saved(tmp_path, their_config("mixtral", MODELS["mixtral"]))(TOKENS)
    model = kpad.llm.load(tmp_path, precision="int4")
    errors = np.linalg.norm(model.logits(TOKENS) - expected, axis=1)
    # Near a tie, a token may choose another expert.
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.3
    weights = [each.operands[1] for each in model._artifact.dispatches if each.operands]
    storage = {each.shape: each.storage for each in weights}
    assert not storage[64, 3]
    assert "4" in storage[3, 64, 192] and "4" in storage[3, 96, 64]
    # The router gives a token the same bits alone as among others.
    alone, together = model._decoder(8), model._decoder(8).score(TOKENS[:8])
    np.testing.assert_array_equal([alone.feed([token]) for token in TOKENS[:8]], together)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_experts": 4, "num_experts_per_tok": 5}, "num_experts_per_tok.*only 4 experts"),
        ({"num_experts": 10**9}, "num_experts.*up to 1024"),
        ({"mlp_only_layers": "1"}, "mlp_only_layers.*must be a list"),
    ],
)
def test_bad_experts_are_refused(settings, message):
    with pytest.raises(kpad.Error, match=message):
        read_config(Settings("config.json", {"model_type": "qwen3_moe", **SMALL, **settings}))
