"""Compares `kpad.llm` with llama.cpp and its forks: speed and memory, or KL divergence.

    python tools/bench_llm.py MODEL --llama-bench PATH... --at int8 Q8_0.gguf --at int4 Q4_0.gguf

The engines take turns in every round. Each peer tries its settings on each of the files, and gets
the best median for each figure. MODEL may be a GGUF file too.
"""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from bench_llm_peers import Peer, candidates, log_probabilities

import kpad.llm
from kpad.base.tables import markdown_table
from kpad.base.weights import Array

PHASES = ("prefill", "decode")
# Prose that every Python has. Unlike a licence, it is not text that a model knows by heart.
TEXT_TOPICS = ("execmodel", "objects", "exceptions", "naming", "customization", "types")
TEXT = "".join(topics[topic] for topic in TEXT_TOPICS)
KL_PASSAGES, KL_TOKENS = 8, 256
HOPELESS = 0.7  # of a peer's best speeds in the first round; such settings are not run again

Figures = dict[str, float]


@cache
def load(model: str, precision: Any, threads: int) -> kpad.llm.LanguageModel:
    return kpad.llm.load(model, threads, precision=precision)


def time_kpad(model: str, precision: str, threads: int, prompt: int, generated: int) -> Figures:
    """Tokens a second, for the prompt and for greedy tokens after it. It warms up, as peers do."""
    loaded = load(model, precision, threads)
    tokens, decoder = loaded.encode(TEXT, chat=False)[:prompt], loaded._decoder(prompt + generated)
    decoder.feed(tokens)
    decoder.truncate(0)
    start = time.perf_counter()
    token = int(decoder.feed(tokens).argmax())
    middle = time.perf_counter()
    for _ in range(generated):
        token = int(decoder.feed([token]).argmax())
    end = time.perf_counter()
    status = Path("/proc/self/status").read_text()
    return {
        "prefill": prompt / (middle - start),
        "decode": generated / (end - middle),
        "peak": int(status.partition("VmHWM:")[2].split()[0]) * 1024,
        "bytes": loaded._artifact.size,
    }


def compile_first(model: str, precision: str) -> None:
    load(model, precision, 1)


def own_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def speed_row(
    options: argparse.Namespace, precision: str, files: list[str], threads: int
) -> list[str]:
    sizes = threads, options.prompt, options.generated
    own: list[Figures] = []
    runs: dict[Peer, list[Figures]] = {
        peer: []
        for program in options.llama_bench
        for file in files
        for peer in candidates(program, Path(file))
    }
    with own_process() as process:
        for _ in range(options.rounds):
            for number, (peer, results) in enumerate(runs.items()):
                if number % 3 == 0:  # kpad's turns are spread over the round
                    own.append(process.submit(time_kpad, options.model, precision, *sizes).result())
                results.append(peer.time(*sizes))
            runs = {peer: results for peer, results in runs.items() if is_hopeful(peer, runs)}
    ours, theirs = medians(own), {peer: medians(results) for peer, results in runs.items()}
    row = [precision, str(threads)]
    for phase in PHASES:
        best = [
            max((peer for peer in theirs if peer.program == each), key=lambda p: theirs[p][phase])
            for each in options.llama_bench
        ]
        for peer in best:
            print(f"{precision}, {threads} threads, {phase}:", peer.file.name, *peer.settings)
        speeds = [ours[phase], *(theirs[peer][phase] for peer in best)]
        row += [" / ".join(f"{x:.3g}" if x < 100 else f"{x:.0f}" for x in speeds)]
        row += [f"{speeds[0] / max(speeds[1:]):.2f}x"]
    for size in ("bytes", "peak"):
        least = min(figures[size] for figures in theirs.values())
        row.append(f"{ours[size] / 1e6:.0f} / {least / 1e6:.0f}")
    return row


def is_hopeful(peer: Peer, runs: dict[Peer, list[Figures]]) -> bool:
    rivals = [results[0] for other, results in runs.items() if other.program == peer.program]
    return any(runs[peer][0][p] >= HOPELESS * max(each[p] for each in rivals) for p in PHASES)


def medians(runs: list[Figures]) -> Figures:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def print_speeds(options: argparse.Namespace) -> None:
    rows = []
    for precision, *files in options.at:
        with own_process() as process:  # whose memory does not count
            process.submit(compile_first, options.model, precision).result()
        rows += [speed_row(options, precision, files, threads) for threads in options.threads]
    header = ["precision", "threads", "prefill, tokens/s", "ratio", "decode, tokens/s", "ratio"]
    print(markdown_table([*header, "file, MB", "peak memory, MB"], rows))


def print_divergences(options: argparse.Namespace) -> None:
    """From kpad's logits at f32, which tools/check_llm.py compares with those of transformers."""

    def normalized(logits: Array) -> Array:
        shifted: Array = logits.astype(np.float64) - logits.max(1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(1, keepdims=True))
        return shifted

    @cache
    def kpads(precision: str) -> Array:
        model = load(options.model, precision, max(options.threads))
        return normalized(np.concatenate([model.logits(p)[KL_TOKENS // 2 : -1] for p in passages]))

    def row(name: str, size: int, others: Array) -> list[str]:
        divergence = (np.exp(kpads("f32")) * (kpads("f32") - others)).sum(1).mean()
        return [name, f"{size / 1e6:.1f}", f"{divergence:.2e}"]

    rows = []
    for precision, *files in options.at:
        for file in map(Path, files):
            program = options.llama_bench[0]
            passages, logits = log_probabilities(program, file, TEXT, KL_TOKENS, KL_PASSAGES)
            rows.append(row(file.name, file.stat().st_size, normalized(logits)))
        size = load(options.model, precision, max(options.threads))._artifact.size
        rows.append(row(f"kpad, {precision}", size, kpads(precision)))
    print(markdown_table(["engine", "file, MB", "mean KL divergence"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("model")
    add("--llama-bench", nargs="+", type=Path, required=True, metavar="PATH", help="of each peer")
    add(
        "--at",
        nargs="+",
        action="append",
        required=True,
        metavar=("PRECISION", "GGUF"),
        help="kpad's precision, and the peers' files for it",
    )
    add("--threads", nargs="+", type=int, default=[1, 2])
    add("--prompt", type=int, default=128, help="tokens")
    add("--generated", type=int, default=64, help="tokens")
    add("--rounds", type=int, default=5)
    add(
        "--kl", action="store_true", help="measure accuracy, with the first peer's llama-perplexity"
    )
    options = parser.parse_args()
    if any(len(each) < 2 for each in options.at):
        parser.error("--at takes a precision and at least one file")
    (print_divergences if options.kl else print_speeds)(options)


if __name__ == "__main__":
    main()
