"""The `kpad-opt` command, which follows mlir-opt's habits."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from kpad.cli.ending import exit_status


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv`, the command has the process to itself."""
    with _never_collected() if argv is None else nullcontext():
        from kpad.cli.opt_run import run

    return exit_status("kpad-opt", lambda: run(sys.argv[1:] if argv is None else argv))


@contextmanager
def _never_collected() -> Iterator[None]:
    """Searching the compiler's modules for garbage would take a fifth of a short run."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


if __name__ == "__main__":
    sys.exit(main())
