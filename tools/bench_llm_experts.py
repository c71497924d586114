"""Times a mixture of experts against a dense model of its active size, with random weights.

    python tools/bench_llm_experts.py [--precision int8]

The layers have the shapes of Qwen3-30B-A3B, with fewer experts to choose among.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

import kpad.llm
from kpad.base.timing import in_turns
from kpad.llm import Generation, LanguageModel

sys.path.append(str(Path(__file__).parents[1] / "test" / "llm"))
from tiny_checkpoints import EOS, tensor_shapes, write_tokenizer

WIDTH, EXPERT_WIDTH, EXPERTS, CHOSEN, HEAD, USERS = 2048, 768, 32, 8, 128, 8
DENSE: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 272,  # so small that the head, which the two have in common, takes no time
    "hidden_size": WIDTH,
    "intermediate_size": CHOSEN * EXPERT_WIDTH,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": HEAD,
    "max_position_embeddings": 1024,
}
MIXTURE: dict[str, Any] = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": EXPERTS,
    "num_experts_per_tok": CHOSEN,
    "moe_intermediate_size": EXPERT_WIDTH,
    "norm_topk_prob": True,
}


def shapes_of(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = tensor_shapes(config)
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        shapes |= {f"{at}.self_attn.{part}_norm.weight": (HEAD,) for part in "qk"}
        if "num_experts" in config:
            shapes = {key: shape for key, shape in shapes.items() if f"{at}.mlp" not in key}
            shapes[f"{at}.mlp.gate.weight"] = EXPERTS, WIDTH
            shapes[f"{at}.mlp.experts.gate_up_proj"] = EXPERTS, 2 * EXPERT_WIDTH, WIDTH
            shapes[f"{at}.mlp.experts.down_proj"] = EXPERTS, WIDTH, EXPERT_WIDTH
    return shapes


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    """The embeddings are large beside what the layers add, so tokens choose different experts."""
    pool = (np.random.default_rng(0).normal(size=10_000_019) * 0.02).astype(ml_dtypes.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    for number, (key, shape) in enumerate(shapes_of(config).items()):
        weight = np.resize(np.roll(pool, number * 7919), prod(shape)).reshape(shape)
        weight = (weight * 256).astype(pool.dtype) if "embed" in key else weight
        places[key] = f"model-{number}.safetensors"
        save_file({key: weight if shape[1:] else np.ones_like(weight)}, folder / places[key])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))


def finish(model: LanguageModel, prompt: int, tokens: int, seed: int = 0) -> Generation:
    ids = np.random.default_rng(seed).integers(0, 256, prompt)
    reply = model.stream(ids, max_tokens=tokens, temperature=2, seed=seed, logit_bias={EOS: -100})
    list(reply)
    return reply


def decode(model: LanguageModel) -> float:
    reply = finish(model, 8, 33)
    return (len(reply.tokens) - 1) / reply.decode_seconds


def prefill(model: LanguageModel) -> float:
    return 128 / finish(model, 128, 1).prefill_seconds


def decode_for_many(model: LanguageModel) -> float:
    with ThreadPoolExecutor(USERS) as pool:
        start = time.perf_counter()
        replies = list(pool.map(lambda seed: finish(model, 1, 16, seed), range(USERS)))
        return sum(len(reply.tokens) for reply in replies) / (time.perf_counter() - start)


def compare(
    name: str, rate_of: Callable[[LanguageModel], float], models: list[LanguageModel], rounds: int
) -> None:
    rates: dict[LanguageModel, list[float]] = {model: [] for model in models}
    for model in in_turns(models, rounds):
        rates[model].append(rate_of(model))
    ours, dense = map(statistics.median, rates.values())
    print(f"{name}, tokens/s: {ours:.0f} with experts, {dense:.0f} dense: {ours / dense:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=7, help="0 only compiles")
    parser.add_argument("--folder", type=Path, help="keep the checkpoints here, for another run")
    given = parser.parse_args()
    options = {"precision": given.precision, "speculate": False, "cache_mb": 0}
    with tempfile.TemporaryDirectory() as scratch:
        models = []
        for config in (MIXTURE, DENSE):
            folder = Path(given.folder or scratch, config["model_type"])
            if not (folder / "config.json").exists():
                write_checkpoint(folder, config)
            models.append(kpad.llm.load(folder, given.threads, calibrate=False, **options))
            prefill(models[-1])  # brings in the weights' pages
        tasks = {"decode": decode, f"{USERS} users": decode_for_many, "prefill": prefill}
        for name, rate_of in tasks.items() if given.rounds else ():
            compare(name, rate_of, models, given.rounds)


if __name__ == "__main__":
    main()
