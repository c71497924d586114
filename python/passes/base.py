"""What a pass is, and what passes share besides the module."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from iree.compiler import ir

from kpad.ir.locations import describe
from kpad.program import Dispatch
from kpad.targets import Target, find_target
from kpad.weights import Weights

Padding = Literal["auto", "always", "never"]


def pass_target(name: str) -> Target:
    """To a pass, bare `cuda` is any architecture, and kpad's own CUDA kernels need sm_80."""
    return find_target("cuda:sm_75" if name == "cuda" else name)


def pass_option(target: Target) -> str:
    """The name that `pass_target` takes for exactly this target."""
    return "cuda:sm_80" if target.name == "cuda" else target.name


@dataclass
class Compilation:
    weights: Weights = field(default_factory=Weights)
    remarks: list[str] = field(default_factory=list)
    dispatches: list[Dispatch] = field(default_factory=list)

    def remark(self, op: ir.Operation, message: str) -> None:
        self.remarks.append(f"{describe(op.location)}: remark: {message}")


class Pass(ABC):
    """A frozen dataclass whose fields are its options, and whose docstring is its help."""

    name: ClassVar[str]

    @abstractmethod
    def run(self, module: ir.Operation, compilation: Compilation) -> None: ...
