"""Compiles and runs a checkpoint of LLaMA-3-8B's shapes with random weights.

    python tools/bench_llm_8b.py [--precision int4]

It needs 16 GB in the temporary folder for the checkpoint, and room there for the artifact.
Memory is sampled over the whole process tree, IREE's compiler included (Linux only).
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

sys.path.append(str(Path(__file__).parents[1] / "test" / "llm"))
from tiny_checkpoints import tensor_shapes, write_tokenizer

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}


def write_checkpoint(folder: Path) -> None:
    # Drawing eight billion numbers would take longer than compiling them, so a pool repeats.
    pool = (np.random.default_rng(0).normal(size=10_000_019) * 0.02).astype(ml_dtypes.bfloat16)
    places = {}
    for number, (key, shape) in enumerate(tensor_shapes(CONFIG).items()):
        weight = np.resize(np.roll(pool, number * 7919), prod(shape)).reshape(shape)
        places[key] = f"model-{number}.safetensors"
        save_file({key: weight if shape[1:] else np.ones_like(weight)}, folder / places[key])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    write_tokenizer(folder)


def memory_of(process: int | str, field: str) -> int:
    """Bytes, with those of its descendants."""
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{process}/status").read_text()
        children = Path(f"/proc/{process}/task/{process}/children").read_text().split()
        own = int(status.partition(f"{field}:")[2].split()[0]) * 1024
        return own + sum(memory_of(child, field) for child in children)
    return 0


def measure(label: str, command: list[str], cache: Path) -> None:
    start, private, resident = time.perf_counter(), 0, 0
    used = sum(os.times()[2:4])
    environment = {**os.environ, "KPAD_CACHE_DIR": str(cache)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            private = max(private, memory_of(process.pid, "RssAnon"))
            resident = max(resident, memory_of(process.pid, "VmRSS"))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{label} failed")
    print(
        f"{label}: {time.perf_counter() - start:.0f} s "
        f"({sum(os.times()[2:4]) - used:.0f} s of CPU time), "
        f"peak memory {private / 1e9:.2f} GB private and {resident / 1e9:.2f} GB resident",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--precision", default="int4")
    parser.add_argument("--folder", type=Path, help="keep the checkpoint here, for another run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, cache = options.folder or Path(scratch, "checkpoint"), Path(scratch, "cache")
        if not (folder / "config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_checkpoint(folder)
        command = [sys.executable, "-m", "kpad.cli.main", "generate", str(folder), "--raw"]
        command += ["--precision", options.precision, "--no-calibration"]
        measure("compiling", [*command, "--prompt", "x", "--max-tokens", "1"], cache)
        print(f"artifact: {sum(f.stat().st_size for f in cache.rglob('*.kpad')) / 1e9:.2f} GB")
        measure("generating", [*command, "--prompt", "x" * 127, "--max-tokens", "32"], cache)


if __name__ == "__main__":
    main()
