"""Searches for faster schedules of a model's kernels. See docs/tuning.md."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kpad.tuning.tuner import tune

__all__ = ["tune"]


def __getattr__(name: str) -> Any:
    """Reading a log and measuring need no compiler, so the tuner is imported on demand."""
    if name != "tune":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kpad.tuning.tuner import tune

    return tune
