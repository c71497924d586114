"""What the commands for language models share."""

from __future__ import annotations

import argparse
import io
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kpad.llm import Generation, LanguageModel

_ENDINGS = {
    "max_tokens": "; cut off by --max-tokens",
    "context": "; the context is full",
    "cancelled": "; interrupted",
}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """`--target` is added with the other commands'."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder or hub id, or a .gguf or .kpad file")
    add("--precision", help="f32 (the default), bf16, f16, int8 or int4")
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--calibrate", metavar="FILE", help="with int4: text like that which the model will see"
    )
    add_no_calibration(either)
    add("--threads", type=int, metavar="N", help="default: every usable core")
    add("--draft", metavar="MODEL", help="a smaller model that guesses the next tokens")
    add("--no-speculation", action="store_true", help="do not guess that the text repeats itself")
    add(
        "--cache-mb",
        type=int,
        default=1024,
        metavar="N",
        help="memory for the KV caches of earlier replies; default: 1024",
    )


def add_no_calibration(parser: argparse._ActionsContainer) -> None:
    purpose = "round a language model to int4 on no text: quicker to compile, and less accurate"
    parser.add_argument("--no-calibration", action="store_true", help=purpose)


def load_model(arguments: argparse.Namespace, **more: Any) -> LanguageModel:
    # Imported here, because every command loads this file for its arguments.
    from kpad.cli.common import progress_on_stderr
    from kpad.llm import load

    with progress_on_stderr() as progress:
        return load(
            arguments.model,
            arguments.threads,
            target=arguments.target,
            precision=arguments.precision,
            calibrate=not arguments.no_calibration
            if arguments.calibrate is None
            else arguments.calibrate,
            draft=arguments.draft,
            speculate=not arguments.no_speculation,
            cache_mb=arguments.cache_mb,
            progress=progress,
            **more,
        )


def print_piece(piece: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "replace":
        sys.stdout.reconfigure(errors="replace")  # for a terminal that lacks some characters
    print(piece, end="", flush=True)


def print_summary(reply: Generation) -> None:
    """Ends the reply's line, and gives its counts and speeds on stderr."""
    read, cached, written = len(reply.prompt_tokens), reply.cached_tokens, len(reply.tokens)
    prompt, answer = [f"prompt: {read} tokens"], [f"reply: {written} tokens"]
    if cached:
        prompt.append(f"{cached} cached")
    if written:
        prompt.append(f"{(read - cached) / reply.prefill_seconds:.1f} tokens/s")
    if written > 1:  # the first token comes from the prompt's own pass
        answer.append(f"{(written - 1) / reply.decode_seconds:.1f} tokens/s")
    print(flush=True)
    ending = _ENDINGS.get(reply.ending or "", "")
    print(f"{', '.join(prompt)}; {', '.join(answer)}{ending}", file=sys.stderr)
