"""At int8 and int4, no batch, guess or cached prompt changes a bit of a reply's logits."""

from functools import partial

import pytest
from llm.scripted_replies import drain, forced, logits_along, prompt_of
from numpy.testing import assert_array_equal

import kpad.llm


@pytest.fixture(params=[("qwen2", "int8"), ("llama31", "int4")], ids="-".join)
def load(request, folder_of):
    """The Qwen has a sliding window in one layer."""
    name, precision = request.param
    return partial(kpad.llm.load, folder_of(name), precision=precision)


@pytest.fixture
def alone(load):
    return partial(logits_along, load(1, cache_mb=0, speculate=False))


@pytest.mark.parametrize("batch", [2, 8])
def test_in_a_batch_that_replies_join_and_leave(load, alone, batch):
    """Some cross a block of keys or outgrow their place, and long prompts are cut otherwise."""
    model, jobs = load(2, batch=batch, speculate=False), []
    shapes = [(120, 290), (1, 140), (127, 70), (257, 60), (8, 60), (9, 60), (128, 60), (600, 40)]
    for seed, (length, count) in enumerate([*shapes, (129, 3), (30, 20), (255, 20)]):
        prompt, answer = prompt_of(seed, length), prompt_of(100 + seed, count)
        jobs.append((prompt, answer, *forced(model, prompt, answer)))
        for _ in range(seed % 4):
            model._scheduler.next_token(jobs[0][2])
    for prompt, answer, request, shown in jobs:
        drain(model, request)
        assert_array_equal(shown, alone(prompt, answer))


@pytest.mark.parametrize("count", range(1, 8))
def test_among_right_and_wrong_guesses(load, alone, count, monkeypatch):
    model, prompt, answer = load(2), prompt_of(0, 110), prompt_of(1, 40)
    request, shown = forced(model, prompt, answer)
    guessable = [token + (place % 11 == 10) for place, token in enumerate(prompt + answer)]

    def guess(tokens, most):
        return guessable[len(tokens) :][: min(count, most)]

    monkeypatch.setattr(request.repeats, "guess", guess)
    drain(model, request)
    assert 0 < request.accepted < request.guessed
    assert_array_equal(shown, alone(prompt, answer))


def test_after_any_part_of_the_prompt_was_cached(load, alone):
    text, answer, cached = prompt_of(0, 300), prompt_of(1, 3), []
    lengths = [(300, 300), (299, 300), (295, 300), (150, 300), (9, 300), (8, 300), (300, 8), (9, 9)]
    for earlier, length in lengths:
        model = load(2)
        logits_along(model, text[:earlier], answer)
        request, shown = forced(model, text[:length], answer)
        drain(model, request)
        cached.append(request.cached_tokens)
        assert_array_equal(shown, alone(text[:length], answer))
    assert cached == [291, 291, 291, 150, 9, 0, 0, 0]
