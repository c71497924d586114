"""Measures a language model over many turns, for many users, and with speculation.

python tools/bench_llm_turns.py HuggingFaceTB/SmolLM2-135M-Instruct
python tools/bench_llm_turns.py HuggingFaceTB/SmolLM2-360M-Instruct --only speculation \\
    --draft HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from typing import Any, TypeAlias

import numpy as np

import kpad.llm
from kpad.base.timing import in_turns
from kpad.llm import Generation, LanguageModel

Loader: TypeAlias = Callable[..., LanguageModel]

WORDS = topics["execmodel"].split()  # prose that every Python has
SUBJECTS = ["a lighthouse", "a lost dog", "the first snow", "a long train journey"]
SUBJECTS += ["an old clockmaker", "a desert city", "two rival bakers", "a ship in a storm"]
STORIES = [f"Write a long story about {subject}." for subject in SUBJECTS]
CODE = """\
def summarize(orders):
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        totals[order.customer] = totals.get(order.customer, 0) + price
    best = max(totals, key=totals.get)
    return best, totals[best]
"""
EDIT = f"Rename the function to best_customer, and show all of the code.\n\n```python\n{CODE}```"
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "editing code": (EDIT, {}),
    "a story": (STORIES[0], {}),
    "a story at temperature 2": (STORIES[0], {"temperature": 2.0, "seed": 0}),  # hard to guess
}


def finish(model: LanguageModel, prompt: str, tokens: int) -> Generation:
    list(reply := model.stream(prompt, max_tokens=tokens))
    return reply


def warm(model: LanguageModel) -> LanguageModel:
    """Brings in the weights' pages, and leaves no prefix that could be reused."""
    model.generate([1], max_tokens=3)
    return model


def turns(load: Loader, rounds: int) -> None:
    times: list[list[float]] = []
    for _ in range(rounds):
        model, messages = warm(load()), []
        times.append([])
        for turn in range(10):
            passage = " ".join(WORDS[70 * turn : 70 * (turn + 1)])
            messages.append({"role": "user", "content": f"Explain this: {passage}"})
            start = time.perf_counter()
            first = next(reply := model.stream(messages, max_tokens=40), "")
            times[-1].append(time.perf_counter() - start)
            messages.append({"role": "assistant", "content": first + "".join(reply)})
    medians = np.median(times, axis=0)
    print("first token of each turn, ms:", *(f"{1e3 * seconds:.0f}" for seconds in medians))
    print(f"turn 10 has {len(reply.prompt_tokens)} tokens, of which {reply.cached_tokens} cached")
    print(f"turn 10 over turn 1: {medians[-1] / medians[0]:.2f}x")


def users(load: Loader, rounds: int) -> None:
    """The times include the prompts."""
    model = warm(load(cache_mb=0))
    rates: dict[int, list[float]] = {1: [], len(STORIES): []}
    replies: dict[int, list[Generation]] = {}
    for count in in_turns(list(rates), rounds):
        with ThreadPoolExecutor(count) as pool:
            start = time.perf_counter()
            replies[count] = list(pool.map(partial(finish, model, tokens=128), STORIES))
            seconds = time.perf_counter() - start
        rates[count].append(sum(len(reply.tokens) for reply in replies[count]) / seconds)
    one, many = map(statistics.median, rates.values())
    print(f"tokens/s: {one:.0f} for one user, {many:.0f} for {len(STORIES)}: {many / one:.2f}x")
    compare(model, *replies.values())


def speculation(load: Loader, rounds: int, draft: str | None) -> None:
    """The times are those of decoding, in which a draft also reads the prompt."""
    ways: dict[str, dict[str, Any]] = {"none": {"speculate": False}, "repeats": {}}
    ways |= {"repeats and the draft": {"draft": draft}} if draft else {}
    models = [warm(load(cache_mb=0, **options)) for options in ways.values()]
    for task, (prompt, sampling) in TASKS.items():
        rates = []
        for _ in range(rounds):
            replies = [model.stream(prompt, max_tokens=128, **sampling) for model in models]
            side_by_side(replies)
            rates.append([(len(reply.tokens) - 1) / reply.decode_seconds for reply in replies])
        ratios = np.median([np.divide(own, own[0]) for own in rates], axis=0)
        for way, reply, ratio in list(zip(ways, replies, ratios, strict=True))[1:]:
            right, guessed = reply.guesses
            counts = f"{len(reply.tokens)} tokens, {right} of {guessed} guesses right"
            print(f"speculation on {task}, from {way}: {ratio:.2f}x ({counts})")
            compare(models[0], replies[:1], [reply])


def side_by_side(replies: list[Generation]) -> None:
    """Reads them in turns, so that the machine's drift meets all."""
    while unfinished := [reply for reply in replies if not reply.ending]:
        behind = min(unfinished, key=lambda reply: len(reply.tokens))
        goal = len(behind.tokens) + 8
        while len(behind.tokens) < goal and not behind.ending:
            next(behind, None)


def compare(model: LanguageModel, plain: list[Generation], others: list[Generation]) -> None:
    """Where two replies part, says how near their tokens' logits are."""
    gaps = []
    for one, other in zip(plain, others, strict=True):
        if one.tokens != other.tokens:
            place = next(n for n, token in enumerate(one.tokens) if token != other.tokens[n])
            logits = model.logits(one.prompt_tokens + one.tokens[:place])[-1]
            gaps.append(abs(logits[one.tokens[place]] - logits[other.tokens[place]]))
    parted = f"; the others part where two logits are within {max(gaps):.1g}" if gaps else ""
    print(f"  {len(plain) - len(gaps)} of {len(plain)} replies are unchanged{parted}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--draft", help="a smaller model for the speculation")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["turns", "users", "speculation"])
    given = parser.parse_args()
    load = partial(kpad.llm.load, given.model, given.threads, precision=given.precision)
    parts: dict[str, Callable[[Loader, int], None]] = {
        "turns": turns,
        "users": users,
        "speculation": partial(speculation, draft=given.draft),
    }
    for name in [given.only] if given.only else parts:
        parts[name](load, given.rounds)


if __name__ == "__main__":
    main()
