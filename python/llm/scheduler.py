"""Advances all the replies that are under way, a step at a time.

There is no thread of its own. A reader that finds no token ready runs the next step, for every
reply, while the other readers wait. So a slow reader holds nobody up, and an idle model is idle.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from kpad.base.errors import Error
from kpad.base.weights import Array
from kpad.llm.batch import step_together
from kpad.llm.decoder import Decoder, chunks
from kpad.llm.draft import Draft, cost_of_a_guess
from kpad.llm.prefixes import Prefixes
from kpad.llm.runner import MOST_TOGETHER, Runner
from kpad.llm.speculation import MOST_GUESSES, Repeats


class Busy(Error):
    """The batch and the queue are both full. Ask again when a reply has ended."""


@dataclass(frozen=True)
class Serving:
    """How a model shares itself among replies. See `load`."""

    batch: int
    queue: int | None
    cache_mb: int
    speculate: bool

    def __post_init__(self) -> None:
        if type(self.batch) is not int or not 1 <= self.batch <= MOST_TOGETHER:
            raise Error(f"batch is {self.batch!r}; it must be from 1 to {MOST_TOGETHER}")
        queue = 0 if self.queue is None else self.queue
        for name, value in (("queue", queue), ("cache_mb", self.cache_mb)):
            if type(value) is not int or value < 0:
                raise Error(f"{name} is {value!r}; it must be a whole number, 0 or more")


@dataclass(eq=False)
class Request:
    """What is asked of one reply, and how far it has come."""

    tokens: list[int]  # the prompt's, and then the reply's
    end: int  # the most that there may be
    sampler: Callable[[Array], int]  # called once for each token of the reply, in order
    stop_tokens: Collection[int]
    ready: deque[tuple[int, float]] = field(default_factory=deque)  # each with its seconds
    seconds: float = 0.0  # spent since the last token
    cached_tokens: int = 0
    guessed: int = 0
    accepted: int = 0
    is_done: bool = False
    is_cancelled: bool = False
    failure: Exception | None = None
    decoder: Decoder | None = None
    repeats: Repeats = field(default_factory=Repeats)
    draft: Draft | None = None

    @property
    def is_over(self) -> bool:
        return self.is_done or self.is_cancelled

    def advance(self, logits: Array, since: float) -> None:
        try:
            token = self.sampler(logits)
        except Exception as failure:
            return self.fail(failure)
        self.tokens.append(token)
        self.ready.append((token, self.seconds + time.perf_counter() - since))
        self.seconds = 0.0
        self.is_done = token in self.stop_tokens or len(self.tokens) == self.end
        return None

    def fail(self, failure: Exception) -> None:
        self.failure, self.is_done, self.decoder = failure, True, None


class Scheduler:
    """Any thread may call its public methods."""

    def __init__(self, runner: Runner, serving: Serving, draft: Runner | None = None) -> None:
        self.runner, self._serving = runner, serving
        # With a draft model, the two keep about as many tokens each.
        sizes = [each.layout.size(1 << 16) if each else 0 for each in (runner, draft)]
        limit, draft_limit = (serving.cache_mb * 10**6 * size // sum(sizes) for size in sizes)
        self.prefixes = Prefixes(runner, limit)
        self._draft_prefixes = Prefixes(draft, draft_limit) if draft else None
        self._draft_cost = cost_of_a_guess(runner.config, draft.config) if draft else 0.0
        self._changed = threading.Condition()
        self._stepper: int | None = None  # the thread that is running a step
        self._requests: list[Request] = []  # in order of arrival; the first are the batch
        self._has_just_read = False

    def submit(self, request: Request) -> None:
        batch, queue = self._serving.batch, self._serving.queue
        with self._changed:
            self._requests = [each for each in self._requests if each.decoder or not each.is_over]
            if queue is not None and sum(not r.is_over for r in self._requests) >= batch + queue:
                raise Busy(f"the model is busy: {batch} replies are under way, and {queue} wait")
            self._requests.append(request)

    def cancel(self, request: Request) -> None:
        with self._changed:
            request.is_cancelled = True
            self._changed.notify_all()

    def next_token(self, request: Request) -> tuple[int, float] | None:
        """Waits for a token and the seconds that it took. None follows the last."""
        me = threading.get_ident()
        while not (request.is_over or request.ready):
            try:
                with self._changed:
                    if self._stepper is not None:
                        if not (request.is_over or request.ready):
                            self._changed.wait()
                        continue
                    self._stepper = me
                self._step()
            finally:
                with self._changed:
                    if self._stepper == me:
                        self._stepper = None
                        self._changed.notify_all()
        if request.is_cancelled:
            return None
        if not request.ready and request.failure:
            raise request.failure
        return request.ready.popleft() if request.ready else None

    def _step(self) -> None:
        """Reads a piece of one prompt, or decodes. They take turns, so that neither waits long."""
        running = self._retire()[: self._serving.batch]
        decoding = {r: r.decoder for r in running if r.decoder and _lacks_one(r, r.decoder)}
        reading = [request for request in running if request not in decoding]
        self._has_just_read = bool(reading) and not (decoding and self._has_just_read)
        if self._has_just_read:
            with _failing(reading[:1]):
                self._read(reading[0], list(decoding.values()))
        elif len(decoding) > 1 and self.runner.is_host:
            with _failing(decoding):
                start, tokens = time.perf_counter(), [request.tokens[-1] for request in decoding]
                rows = step_together(list(decoding.values()), tokens)
                for request, logits in zip(decoding, rows, strict=True):
                    request.advance(logits, start)
        else:
            for request, decoder in decoding.items():
                with _failing([request]):
                    self._decode(request, decoder)
        self._retire()

    def _retire(self) -> list[Request]:
        """Keeps the caches of the replies that are over, and returns the other replies."""
        with self._changed:
            over = [request for request in self._requests if request.is_over]
            under_way = [request for request in self._requests if request not in over]
            self._requests = under_way.copy()
        for request in over:
            decoder, request.decoder = request.decoder, None
            with contextlib.suppress(Error):  # a cache that there is no memory for is dropped
                if decoder:
                    decoder.truncate(len(request.tokens) - 1)
                    self.prefixes.keep(decoder)
                if request.draft:
                    request.draft.close()
        return under_way

    def _read(self, request: Request, busy: Sequence[Decoder]) -> None:
        start, tokens = time.perf_counter(), request.tokens
        if request.decoder is None:
            request.decoder = self.prefixes.take(tokens, request.end - len(tokens), busy)
            request.decoder.aim_at(len(tokens))
            request.cached_tokens = request.decoder.length
        decoder, most = request.decoder, MOST_TOGETHER if busy else self.runner.chunk
        logits = decoder.step(next(chunks(tokens[decoder.length :], most)), scored=1)
        if decoder.length == len(tokens):
            request.advance(logits[0], start)
        else:
            request.seconds += time.perf_counter() - start

    def _decode(self, request: Request, decoder: Decoder) -> None:
        """A guess counts only if the sampler picks it too, so guessing changes no reply."""
        start = time.perf_counter()
        guesses = self._guess(request)
        request.guessed += len(guesses)
        rows = decoder.step([request.tokens[-1], *guesses], scored=len(guesses) + 1)
        for logits, guess in zip(rows, [*guesses, None], strict=True):
            request.advance(logits, start)
            if request.is_done or request.tokens[-1] != guess:
                break
            start, request.accepted = time.perf_counter(), request.accepted + 1

    def _guess(self, request: Request) -> list[int]:
        most = min(MOST_GUESSES, request.end - len(request.tokens) - 1)
        if not self.runner.config.rotates_alike(len(request.tokens), len(request.tokens) + most):
            return []
        guesses = request.repeats.guess(request.tokens, most) if self._serving.speculate else []
        if guesses or not most or self._draft_prefixes is None:
            return guesses
        vocabulary = self.runner.config.vocabulary
        request.draft = request.draft or Draft(self._draft_prefixes, vocabulary, self._draft_cost)
        return request.draft.guess(request.tokens, most)


def _lacks_one(request: Request, decoder: Decoder) -> bool:
    """Drops what wrong guesses or an interrupted step left, and says if one token is unread."""
    decoder.truncate(len(request.tokens) - 1)
    decoder.aim_at(len(request.tokens))
    return decoder.length == len(request.tokens) - 1


@contextlib.contextmanager
def _failing(requests: Collection[Request]) -> Iterator[None]:
    """A step's failure goes to its own replies, and not to the thread that happened to run it."""
    try:
        yield
    except Exception as failure:
        for request in requests:
            request.fail(failure)
