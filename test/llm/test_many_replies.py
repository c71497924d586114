"""Reused prefixes, batches and speculation, against the NumPy model."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llm.scripted_replies import drain, forced, prompt_of
from llm.tiny_checkpoints import CONFIGS, EOS, reference_logits

import kpad.llm
from kpad.llm.batch import step_together
from kpad.llm.config import read_config
from kpad.llm.draft import cost_of_a_guess
from kpad.llm.kv_cache import KvCache
from kpad.llm.runner import Runner
from kpad.llm.settings import Settings
from kpad.llm.speculation import Repeats


def finished(reply):
    list(reply)
    return reply


def assert_greedy(name, reply):
    """Each token is the reference's best after those before it, near ties aside."""
    logits = reference_logits(name, reply.prompt_tokens + reply.tokens[:-1])[-len(reply.tokens) :]
    assert (logits.max(1) - logits[np.arange(len(logits)), reply.tokens]).max() < 1e-3


@pytest.fixture
def fresh(folder_of):
    return lambda name="llama31", **options: kpad.llm.load(folder_of(name), 1, **options)


@pytest.fixture
def calls(monkeypatch):
    """How many tokens each call of the graph takes."""
    counts, step = [], Runner.step

    def counted(self, cache, row, tokens, *rest):
        counts.append(len(tokens))
        return step(self, cache, row, tokens, *rest)

    monkeypatch.setattr(Runner, "step", counted)
    return counts


def test_a_later_turn_reads_only_what_is_new(fresh, calls):
    model, history = fresh(), []
    for turn in range(4):
        calls.clear()
        reply = finished(model.stream(history + prompt_of(turn, 40), max_tokens=6))
        assert reply.cached_tokens == max(len(history) - 1, 0)
        assert calls[0] == 40 + bool(turn)
        assert_greedy("llama31", reply)
        history = reply.prompt_tokens + reply.tokens


def test_a_shared_opening_is_copied_and_its_source_stays(fresh):
    model, opening = fresh(), prompt_of(0, 50)
    prompts = [opening + prompt_of(seed, 30) for seed in (1, 2, 1, 2)]
    replies = [finished(model.stream(prompt, max_tokens=4)) for prompt in prompts]
    assert [reply.cached_tokens for reply in replies] == [0, 50, 71, 71]
    for reply in replies:
        assert_greedy("llama31", reply)


def test_kept_caches_stay_within_their_limit(fresh):
    model = fresh(cache_mb=1)  # a token takes 1,024 bytes

    def cached(seed, length):
        reply = finished(model.stream(prompt_of(seed, length), max_tokens=1))
        assert 0 < model._scheduler.prefixes.size <= 10**6
        return reply.cached_tokens

    assert [cached(seed, 400) for seed in (0, 1, 0, 2, 0, 1)] == [0, 0, 391, 0, 391, 0]
    assert [cached(3, 1200), cached(3, 1200)] == [0, 976]
    model = fresh(cache_mb=0)
    assert [finished(model.stream("a" * 40, max_tokens=1)).cached_tokens for _ in "ab"] == [0, 0]


@pytest.mark.parametrize("name", ["llama31", "llama2", "qwen2"])
def test_replies_join_and_leave_a_batch_at_any_step(fresh, calls, name):
    model, jobs = fresh(name, batch=10, speculate=False), []
    shapes = [(120, 300), (1, 150), (200, 3), (127, 40), (30, 1), *[(5, 60)] * 8, (300, 20)]
    for seed, (length, count) in enumerate(shapes):
        prompt, answer = prompt_of(seed, length), prompt_of(100 + seed, count)
        jobs.append((prompt, answer, *forced(model, prompt, answer)))
        for _ in range(3):
            model._scheduler.next_token(jobs[0][2])
    for prompt, answer, request, shown in jobs:
        drain(model, request)
        expected = reference_logits(name, prompt + answer[:-1])[-len(answer) :]
        np.testing.assert_allclose(shown, expected, atol=1e-3)
    assert 10 in calls and len(calls) < 330  # the first reply alone takes 300


def test_threads_get_the_replies_that_they_would_get_alone(fresh):
    model = fresh(batch=3)

    def ask(seed):
        return finished(model.stream(prompt_of(0, 20) + prompt_of(seed, seed), max_tokens=30))

    with ThreadPoolExecutor(6) as pool:
        for reply in pool.map(ask, range(12)):
            assert len(reply.tokens) == 30 or reply.tokens[-1] == EOS
            assert_greedy("llama31", reply)


def test_a_full_queue_is_busy_until_a_reply_is_cancelled_or_dropped(fresh):
    model = fresh(batch=1, queue=1)
    first, second = model.stream("a"), model.stream("b")
    next(first)
    with pytest.raises(kpad.llm.Busy, match="busy"):
        model.stream("c")
    first.cancel()
    assert (list(first), first.ending) == ([], "cancelled")
    third = model.stream("c", max_tokens=5)
    gc.disable()
    try:
        del second
        fourth = model.stream("d", max_tokens=5)
    finally:
        gc.enable()
    for reply in (fourth, third):
        assert_greedy("llama31", finished(reply))


def test_a_sampler_that_fails_ends_only_its_own_reply(fresh):
    model = fresh()
    request, _ = forced(model, [1, 2], [3, 4, 5])
    request.end += 5
    assert_greedy("llama31", finished(model.stream("a", max_tokens=12)))
    with pytest.raises(IndexError):
        drain(model, request)


def test_a_nan_does_not_spread_through_a_batch(fresh):
    model, tokens = fresh(), prompt_of(0, 9)
    good, bad = model._decoder(16), model._decoder(16)
    for decoder in (good, bad):
        decoder.feed(tokens[:-1])
    bad.cache.layers[0].array[:] = np.nan
    logits = step_together([good, bad], tokens[-1:] * 2)
    np.testing.assert_allclose(logits[0], reference_logits("llama31", tokens)[-1], atol=1e-3)
    assert np.isnan(logits[1]).all()


@pytest.mark.parametrize("method", ["rebuild", "move"])
def test_an_interrupted_step_spoils_no_other_reply(fresh, monkeypatch, method):
    model, usual = fresh(), getattr(KvCache, method)
    first, second = (model.stream(prompt_of(seed, 9), max_tokens=20) for seed in (1, 2))
    next(first)

    def interrupted(cache, size, contents):
        usual(cache, size, contents)
        if len(contents) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(KvCache, method, interrupted)
        list(first)
    assert first.ending == "cancelled"
    assert_greedy("llama31", finished(second))


@pytest.mark.parametrize("name", ["llama31", "qwen2"])
def test_guesses_save_steps_and_wrong_ones_leave_no_trace(fresh, calls, name):
    model, text = fresh(name), prompt_of(0, 60)
    answer = [*text[:30], 1, *text[31:], 2, 3]
    request, shown = forced(model, text, answer)
    drain(model, request)
    expected = reference_logits(name, text + answer[:-1])[-len(answer) :]
    np.testing.assert_allclose(shown, expected, atol=1e-3)
    assert len(calls) < len(answer) / 2 and request.accepted < request.guessed


def test_guessing_stops_in_a_text_whose_repeats_do_not_go_on():
    repeats, tokens, guessed = Repeats(), [], 0
    for number in range(100):
        for token in (1, 2, 3, 4, 100 + number):
            tokens.append(token)
            guesses = repeats.guess(tokens, 7)
            guessed += token == 4 and bool(guesses)
    assert guessed < 5


@pytest.mark.parametrize(("draft", "least", "most"), [("llama31", 1, 1), ("qwen2", 0, 0.3)])
@pytest.mark.parametrize("options", [{}, {"temperature": 0.1, "seed": 1}])
def test_a_draft_changes_no_reply(fresh, folder_of, draft, least, most, options):
    plain, drafted = fresh(speculate=False), fresh(speculate=False, draft=folder_of(draft))
    drafted._scheduler._draft_cost = 0.2  # as if it were far smaller
    for prompt in ("Once", "Once upon"):
        ours, alone = (
            finished(m.stream(prompt, max_tokens=30, **options)) for m in (drafted, plain)
        )
        assert ours.tokens == alone.tokens and alone.guesses == (0, 0)
        right, guessed = ours.guesses
        assert options or least <= right / guessed <= most


def test_a_draft_rests_while_it_guesses_wrongly_and_is_then_tried_again(fresh, folder_of):
    model = fresh(speculate=False, draft=folder_of("llama31"))
    model._scheduler._draft_cost = 0.45
    prompt, noise = prompt_of(0, 20), prompt_of(1, 200)
    foreseeable = finished(fresh().stream(prompt + noise, max_tokens=150)).tokens
    request, _ = forced(model, prompt, noise + foreseeable)
    for _ in noise:
        model._scheduler.next_token(request)
    assert 0 < request.guessed * 0.45 < 0.05 * len(noise)
    drain(model, request)
    assert request.accepted > len(foreseeable) / 3


def test_a_guess_costs_by_the_weights_that_a_token_reads():
    def config(**changes):
        return read_config(Settings("", CONFIGS["mistral"] | changes))

    mixture = config(model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    assert cost_of_a_guess(mixture, config(intermediate_size=2 * 96)) == pytest.approx(1.1)
    assert 0.1 < cost_of_a_guess(config(num_hidden_layers=40), config()) < 0.2


def test_a_draft_with_other_tokens_is_refused(folder_of, load_with, tmp_path):
    tokenizer = json.loads((folder_of("llama31") / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    load_with({"tokenizer.json": tokenizer}).save(tmp_path / "draft.kpad")
    with pytest.raises(kpad.Error, match=r"draft\.kpad: .* its token 97 is 'b', not 'a'"):
        kpad.llm.load(folder_of("qwen2"), draft=tmp_path / "draft.kpad")


@pytest.mark.parametrize("option", [{"batch": 0}, {"queue": -1}, {"cache_mb": "1"}])
def test_bad_options(fresh, option):
    with pytest.raises(kpad.Error, match=f"{next(iter(option))} is "):
        fresh(**option)
