"""Replies: their tokens, their text and how they end."""

from itertools import islice

import numpy as np
import pytest
from llm.tiny_checkpoints import BOS, EOS, TOOL, reference_logits

import kpad.llm

PROMPT = [BOS, *b"Once upon a time"]


@pytest.fixture(scope="module")
def greedy():
    tokens = list(PROMPT)
    for _ in range(24):
        tokens.append(int(reference_logits("llama31", tokens)[-1].argmax()))
    assert EOS not in tokens
    return tokens[len(PROMPT) :]


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


def test_greedy_tokens_and_text_are_the_reference_models(model, greedy):
    reply = model.stream("Once upon a time", chat=False, max_tokens=24)
    assert "".join(reply) == text_of(greedy) == model.generate(np.array(PROMPT), max_tokens=24)
    assert (reply.prompt_tokens, reply.tokens, reply.ending) == (PROMPT, greedy, "max_tokens")


def test_replies_that_take_turns_do_not_disturb_each_other(model, greedy):
    first, second = model.stream(PROMPT, max_tokens=24), model.stream("other", max_tokens=24)
    while [*islice(first, 1), *islice(second, 1)]:
        pass
    assert first.tokens == greedy


@pytest.mark.parametrize("as_list", [False, True])
def test_a_stop_token_ends_the_reply_and_is_not_shown(load_with, greedy, as_list):
    stop = greedy[9]
    model = load_with(
        {"generation_config.json": {"eos_token_id": [1000, stop] if as_list else stop}}
    )
    reply, count = model.stream(PROMPT), greedy.index(stop)
    assert "".join(reply) == text_of(greedy[:count])
    assert (reply.tokens, reply.ending) == (greedy[: count + 1], "stop")


def test_a_stop_text_ends_the_reply_before_it(model, greedy):
    whole = text_of(greedy)
    stop = whole[7:10]
    reply = model.stream(PROMPT, stop=["never", stop])
    assert ("".join(reply), reply.ending) == (whole[: whole.index(stop)], "stop")


def test_a_special_token_can_be_a_stop(model):
    def tokens(seed, **options):
        reply = model.stream(PROMPT, temperature=50, seed=seed, max_tokens=100, **options)
        list(reply)
        return reply.tokens

    seed = next(seed for seed in range(50) if TOOL in tokens(seed))
    free = tokens(seed)
    assert tokens(seed, stop="<tool>") == free[: free.index(TOOL) + 1] != free


def test_the_reply_ends_with_the_context(model):
    reply = model.stream([65] * (model.context - 3))
    list(reply)
    assert (len(reply.tokens), reply.ending) == (3, "context")
    with pytest.raises(kpad.Error, match="has 1400 tokens, and its context of 1400"):
        model.stream([65] * model.context)


def test_a_seed_repeats_a_sample(model):
    samples = [model.generate("x", temperature=1.5, seed=seed, max_tokens=20) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def test_a_text_is_a_users_message_with_one_start_token(model):
    expected = [BOS, *b"[user]h\xc3\xa9", EOS, *b"[assistant]"]
    assert model.encode("hé") == model.encode([{"role": "user", "content": "hé"}]) == expected
    assert model.encode("{{ 1 }}")[7:14] == [*b"{{ 1 }}"]


def test_templates_are_found_in_each_of_their_places(load_with):
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}]
    assert load_with({"tokenizer_config.json": {"chat_template": named}}).encode("") == [*b"yes"]
    source = "{% for m in messages %}\n  {% if tools is none %}{{ m | tojson }}{% endif %}\n"
    model = load_with({"chat_template.jinja": source + "{% break %}{% endfor %}"})
    assert bytes(model.encode("<é>")).decode() == '{"role": "user", "content": "<é>"}'


def test_without_a_template_a_text_is_continued(load_with):
    model = load_with({"tokenizer_config.json": {}})
    assert model.encode("ab") == [BOS, *b"ab"]
    with pytest.raises(kpad.Error, match="no chat template"):
        model.encode([{"role": "user", "content": "ab"}])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
        ("{{ 1 / 0 }}", "division by zero"),
    ],
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(load_with, template, message):
    with pytest.raises(kpad.Error, match=f"chat_template.jinja: .*{message}"):
        load_with({"chat_template.jinja": template}).encode("hi")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([272], {}, "token 272; the model has 0 to 271"),
        ([-1], {}, "token -1"),
        (b"bytes", {}, "a prompt is a text"),
        (["a", "b"], {}, "a prompt is a text"),
        ("\udcff", {}, "not valid Unicode"),
        ("x", {"max_tokens": 0}, "max_tokens is 0"),
        ("x", {"temperature": -1}, "temperature is -1"),
        ("x", {"temperature": float("nan")}, "temperature is nan"),
        ("x", {"top_p": 0}, "top_p is 0"),
        ("x", {"seed": -1}, "seed is -1"),
        ("x", {"stop": [""]}, "none empty"),
    ],
)
def test_bad_requests(model, prompt, options, message):
    with pytest.raises(kpad.Error, match=message):
        model.stream(prompt, **options)
