"""Replies whose tokens a test chooses, to see the logits that the scheduler gives them."""

import numpy as np

from kpad.llm.scheduler import Request


def prompt_of(seed, length):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def forced(model, prompt, answer):
    """A request whose sampler gives `answer`, and the logits that it is shown."""
    shown = []

    def sampler(logits):
        shown.append(logits.copy())
        return answer[len(shown) - 1]

    request = Request(list(prompt), len(prompt) + len(answer), sampler, ())
    model._scheduler.submit(request)
    return request, shown


def drain(model, request):
    while model._scheduler.next_token(request):
        pass


def logits_along(model, prompt, answer):
    request, shown = forced(model, prompt, answer)
    drain(model, request)
    return shown
