"""Compares `kpad.llm` with transformers at f32: the logits, the chat template and greedy tokens.

    python tools/check_llm.py --torch-python PYTHON [MODEL ...]

PYTHON has torch and transformers. With no MODEL, the tests' tiny random checkpoints are checked,
on a prompt that is long enough for their rope scaling and sliding windows to matter.
"""

import argparse
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

PROMPTS = [
    "Explain why the sky is blue.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Écris une courte histoire sur un café à Tōkyō (東京).",
    "List ten facts about the Moon.",
    "Tell me a story about a lighthouse keeper. " * 12,
]
TOKENS, TOLERANCE = 64, 1e-3


def write_expected(model: str, prompts: Sequence[Any], path: Path) -> None:
    """Runs under --torch-python. Generation goes on past stop tokens."""
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = []
    for prompt in prompts:
        if isinstance(prompt, str):
            prompt = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True
            )["input_ids"]
        with torch.no_grad():
            result, reply = network(torch.tensor([prompt])), list[int]()
            logits = [result.logits[0]]
            while len(reply) < TOKENS:
                reply.append(int(logits[-1][-1].argmax()))
                result = network(torch.tensor([reply[-1:]]), cache=result.cache)
                logits.append(result.logits[0])
        expected.append((prompt, reply, torch.cat(logits).numpy()))
    path.write_bytes(pickle.dumps(expected))


def check(model: str | Path, prompts: Sequence[Any], torch_python: str, scratch: Path) -> bool:
    import kpad.llm

    exchange = scratch / "exchange.pickle"
    exchange.write_bytes(pickle.dumps((str(model), prompts)))
    subprocess.run([torch_python, __file__, "--expect", exchange], check=True)
    ours, agrees = kpad.llm.load(model), True
    for prompt, (tokens, reply, logits) in zip(
        prompts, pickle.loads(exchange.read_bytes()), strict=True
    ):
        decoder, greedy = ours._decoder(len(tokens)), list[int]()
        rows = list(decoder.score(tokens))
        while len(greedy) < TOKENS:
            greedy.append(int(rows[-1].argmax()))
            rows.append(decoder.feed(greedy[-1:]).copy())
        error = np.abs(np.stack(rows) - logits).max()
        equal = ours.encode(prompt) == tokens and greedy == reply
        agrees &= bool(equal and error <= TOLERANCE)
        print(
            f"{Path(model).name}: {len(tokens)} + {TOKENS} tokens "
            f"{'equal' if equal else 'DIFFER'}, logits within {error:.1e}"
        )
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL")
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--expect", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.expect:
        model, prompts = pickle.loads(options.expect.read_bytes())
        write_expected(model, prompts, options.expect)
        return 0

    sys.path.append(str(Path(__file__).parents[1] / "test" / "llm"))
    from tiny_checkpoints import CONFIGS, write_checkpoint

    with tempfile.TemporaryDirectory() as name:
        scratch, ids = Path(name), np.random.default_rng(0).integers(0, 256, 600).tolist()
        cases: list[tuple[Any, Any]] = [(model, PROMPTS) for model in options.models]
        cases = cases or [(write_checkpoint(scratch / kind, kind), [ids]) for kind in CONFIGS]
        results = [check(*case, options.torch_python, scratch) for case in cases]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
