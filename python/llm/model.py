"""`load`, and the model that it returns."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from kpad.base.errors import Error, InputError, ModelError
from kpad.base.progress import Progress, silent
from kpad.base.weights import Array
from kpad.llm.compiled import Compiled, compile_model, is_saved, open_saved
from kpad.llm.decoder import Decoder
from kpad.llm.generation import Generation
from kpad.llm.messages import Messages, as_messages
from kpad.llm.penalties import Penalties
from kpad.llm.runner import Runner
from kpad.llm.sampling import Rule, Sampler
from kpad.llm.scheduler import Request, Scheduler, Serving
from kpad.llm.schemas import SchemaCompiler
from kpad.llm.text import stream_text
from kpad.options import Precision
from kpad.runtime.devices import thread_count
from kpad.targets import find_target

Prompt: TypeAlias = str | Sequence[Any] | Array  # a sequence holds messages or token ids


def load(
    model: str | os.PathLike[str],
    threads: int | None = None,
    *,
    target: str = "cpu",
    precision: Precision | None = None,
    calibrate: str | os.PathLike[str] | bool = True,
    batch: int = 8,
    queue: int | None = None,
    cache_mb: int = 1024,
    speculate: bool = True,
    draft: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
) -> "LanguageModel":
    """Compiles a checkpoint for this CPU or a GPU, or finds the result in the cache.

    `model` is a folder, the id of a model on the Hugging Face hub, or a file that `save` wrote.
    `precision` is f32 by default, and for a saved model the one that it was compiled with.
    At int4, `calibrate` names a file of text like that which the model will read and write.
    With `calibrate=False` the weights are rounded on no text, which is quicker and less accurate.
    `batch` replies are decoded together, and at most `queue` more wait; None is any number.
    The KV caches of replies that have ended are kept for later prompts, within `cache_mb`.
    With `speculate`, a reply's next tokens are guessed where its text repeats itself.
    A `draft` is a smaller model with the same tokens, which guesses them elsewhere too.
    """
    threads, serving = thread_count(threads), Serving(batch, queue, cache_mb, speculate)
    if not isinstance(calibrate, str | os.PathLike | bool):
        raise Error(
            f"calibrate takes the path of a text file or a bool, not {type(calibrate).__name__}"
        )

    def opened(source: Any, precision: Precision | None, text: Path | bool = True) -> Compiled:
        if not isinstance(source, str | os.PathLike):
            raise Error(f"kpad.llm.load takes a folder or a hub id, not {type(source).__name__}")
        if is_saved(source):
            if isinstance(text, Path):
                raise Error(f"{source}: it is compiled already, so it cannot be calibrated")
            return open_saved(Path(source), None if target == "cpu" else target, progress)
        chosen = "f32" if precision is None else precision
        return compile_model(source, [find_target(target)], chosen, progress, text)

    compiled = opened(
        model, precision, calibrate if isinstance(calibrate, bool) else Path(calibrate)
    )
    if precision not in (None, compiled.precision):
        raise Error(f"{compiled.name}: it is compiled at {compiled.precision}, not at {precision}")
    smaller = None if draft is None else opened(draft, compiled.precision)
    return LanguageModel(compiled, threads, serving, smaller)


class LanguageModel:
    """Any number of threads may use it at once. The replies under way are decoded together."""

    def __init__(
        self, compiled: Compiled, threads: int, serving: Serving, draft: Compiled | None
    ) -> None:
        if draft:
            _check_same_tokens(compiled, draft)
        self._compiled, self._draft = compiled, draft
        self._name, self._config, self._artifact = compiled.name, compiled.config, compiled.artifact
        self._tokenizer, self._template = compiled.tokenizer, compiled.template
        self._stop_tokens = compiled.stop_tokens
        self._schemas = SchemaCompiler(self._tokenizer, self._config.vocabulary, self._stop_tokens)
        self._threads, self._serving = threads, serving
        self._started = self._start()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `load` needs nothing beside. On failure an existing file is kept."""
        self._compiled.save(Path(path))

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._config.context

    def generate(self, prompt: Prompt, **options: Any) -> str:
        """The whole reply. The options are those of `stream`."""
        return "".join(self.stream(prompt, **options))

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        json_schema: Mapping[str, Any] | None = None,
        chat: bool = True,
        sanitize: bool = False,
    ) -> Generation:
        """The reply, in pieces of whole characters. It ends before the first of `stop`.

        `prompt`, `chat` and `sanitize` are as for `encode`. A full queue raises `Busy`.
        """
        if not isinstance(max_tokens, int | np.integer) or max_tokens < 1:
            raise Error(f"max_tokens is {max_tokens!r}; it must be a positive whole number")
        stops = [stop] if isinstance(stop, str) else stop
        if not isinstance(stops, Sequence) or not all(isinstance(s, str) and s for s in stops):
            raise Error(f"stop is {stop!r}; it must be a text or a list of texts, none empty")
        tokens = self.encode(prompt, chat=chat, sanitize=sanitize)
        self._check_length(len(tokens), self.context - 1)
        rules: list[Rule] = [
            Penalties(
                tokens,
                self._config.vocabulary,
                repetition=repetition_penalty,
                presence=presence_penalty,
                frequency=frequency_penalty,
                bias=logit_bias,
            )
        ]
        if json_schema is not None:
            rules.append(self._schemas.compile(json_schema))
        sampler = Sampler(temperature, top_p, seed, top_k, rules)
        limit = min(int(max_tokens), self.context - len(tokens))
        continued = () if self._conversation(prompt, chat) else tokens
        stop_tokens = self._stop_tokens | self._tokenizer.special_ids(stops)
        return Generation(
            self._scheduler,
            Request(list(tokens), len(tokens) + limit, sampler, stop_tokens),
            ending_at_limit="max_tokens" if limit == max_tokens else "context",
            stop_texts=stops,
            to_text=partial(
                stream_text, self._tokenizer, context=continued, verbatim=json_schema is not None
            ),
        )

    def logits(self, prompt: Prompt, *, chat: bool = True) -> Array:
        """f32[tokens, vocabulary]: the scores for the token after each of the prompt's."""
        tokens = self.encode(prompt, chat=chat)
        self._check_length(len(tokens), self.context)
        return self._decoder(len(tokens)).score(tokens)

    def encode(self, prompt: Prompt, *, chat: bool = True, sanitize: bool = False) -> list[int]:
        """The tokens of a text, of messages such as {"role": "user", "content": text}, or of ids.

        With `chat`, and a checkpoint that has a chat template, a text is one user's message.
        With `sanitize`, a control token that is spelled inside a message stays plain text.
        """
        tokens: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if messages := self._conversation(prompt, chat):
            if self._template is None:
                raise InputError(
                    f"{self._name}: it has no chat template, so it takes only plain text"
                )
            tokens = self._template(messages, sanitize)
        elif isinstance(prompt, str):
            tokens = self._tokenizer.encode(prompt, add_special_tokens=True)
        elif not isinstance(tokens, list | tuple | range) or not all(
            isinstance(token, int | np.integer) for token in tokens
        ):
            raise InputError(
                "a prompt is a text, a list of messages with roles, or a list of token ids"
            )
        for token in tokens:
            if not 0 <= token < self._config.vocabulary:
                known = f"0 to {self._config.vocabulary - 1}"
                raise InputError(
                    f"{self._name}: the prompt has token {token}; the model has {known}"
                )
        return list(map(int, tokens))

    def _conversation(self, prompt: Any, chat: bool) -> Messages:
        if isinstance(prompt, str):
            return [{"role": "user", "content": prompt}] if chat and self._template else []
        return as_messages(prompt)

    def _check_length(self, count: int, most: int) -> None:
        if count == 0:
            raise InputError("the prompt is empty")
        if count > most:
            raise InputError(
                f"{self._name}: the prompt has {count} tokens, and its context of "
                f"{self.context} has room for a prompt of {most}"
            )

    def _decoder(self, capacity: int) -> Decoder:
        return Decoder(self._scheduler.runner, capacity)

    @property
    def _scheduler(self) -> Scheduler:
        if self._started.runner.process != os.getpid():  # a forked child has none of the workers
            self._started = self._start()
        return self._started

    def _start(self) -> Scheduler:
        runner, draft = Runner(self._artifact, self._config, self._threads), self._draft
        guesser = Runner(draft.artifact, draft.config, self._threads) if draft else None
        return Scheduler(runner, self._serving, guesser)


def _check_same_tokens(model: Compiled, draft: Compiled) -> None:
    """Special tokens and the ends of their tables may differ, which costs only some guesses."""
    for token in range(min(model.tokenizer.size, draft.tokenizer.size)):
        ours, theirs = model.tokenizer.piece_of(token), draft.tokenizer.piece_of(token)
        if ours != theirs and None not in (ours, theirs):
            raise ModelError(
                f"{draft.name}: a draft needs the tokens of {model.name}, "
                f"and its token {token} is {theirs!r}, not {ours!r}"
            )
