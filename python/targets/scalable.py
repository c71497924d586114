"""The CPUs whose vector length differs from chip to chip."""

from dataclasses import replace

from kpad.targets.description import Target


def scalable_targets() -> list[Target]:
    return []


def specialize(target: Target, vscale: int) -> Target:
    """`target` for vectors of exactly `vscale` times 128 bits. The catalog names the result."""
    assert target.vectors is not None
    return replace(target, vectors=replace(target.vectors, vscale=vscale))
