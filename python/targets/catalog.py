"""The targets that kpad knows by name."""

import operator
import re
from dataclasses import replace

from kpad.errors import Error
from kpad.targets.cpus import cpu_targets
from kpad.targets.description import Target
from kpad.targets.gpus import find_gpu, gpu_targets
from kpad.targets.host import host_architecture, why_not_here
from kpad.targets.scalable import scalable_targets, specialize

_VSCALES = (1, 2, 4, 8, 16)
_SPECIALIZED = re.compile(r"(.+):vscale(\d{1,4})")
_TRIPLE = re.compile(r"(\w+?)(?:-unknown|-pc)?-linux(?:-gnu)?(\+.*)?")
_BASELINES = {"x86_64": "+avx2", "aarch64": "+neon", "riscv64": "+v"}

_CPUS = {target.name: target for target in (*cpu_targets(), *scalable_targets())}


def all_targets() -> list[Target]:
    return [*_CPUS.values(), *gpu_targets()]


def find_target(name: str, vscale: int | None = None) -> Target:
    """`cpu` is the most capable CPU target that this machine can run.

    The result's own name finds it again, with its `vscale`.
    """
    if not isinstance(name, str):
        raise Error(f"a target is given by its name, not as {type(name).__name__}")
    if specialized := _SPECIALIZED.fullmatch(name):
        if vscale not in (None, int(specialized[2])):
            raise Error(f"the target '{name}' cannot also have the vscale {vscale}")
        name, vscale = specialized[1], int(specialized[2])
    target = _named(name)
    return target if vscale is None else _with_vscale(target, vscale)


def _named(name: str) -> Target:
    if name == "cpu":
        return _host_target()
    short = name
    if triple := _TRIPLE.fullmatch(name):
        short = triple[1] + (triple[2] or _BASELINES.get(triple[1], ""))
    if target := _CPUS.get(short) or find_gpu(name):
        return target
    names = ", ".join(target.name for target in all_targets())
    raise Error(f"unknown target '{name}'; the targets are cpu, {names}")


def _with_vscale(target: Target, vscale: int) -> Target:
    if not (target.vectors and target.vectors.scalable):
        raise Error(f"vscale is for a target with scalable vectors, and {target.name} has none")
    if vscale not in _VSCALES or not hasattr(vscale, "__index__"):
        raise Error(
            f"vscale is {vscale!r}; it is the vectors' length in units of 128 bits, "
            f"and must be one of {', '.join(map(str, _VSCALES))}"
        )
    vscale = operator.index(vscale)
    return replace(specialize(target, vscale), name=f"{target.name}:vscale{vscale}")


def _host_target() -> Target:
    for target in _CPUS.values():
        if not why_not_here(target):
            return target
    raise Error(f"this {host_architecture()} CPU is not supported: kpad needs AVX2 or 64-bit Arm")
