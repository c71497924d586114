"""What the compiler hands to the runtime."""

from dataclasses import dataclass, field
from typing import Literal

from kpad.errors import Error
from kpad.symbolic import Dim
from kpad.targets import Target, find_target
from kpad.weights import Weights

Precision = Literal["f32", "bf16", "f16", "int8", "int4"]

# A module with random ops has two globals, and a function that sets the first and clears the other.
SEED, CALLS, SET_SEED = "kpad.seed", "kpad.calls", "kpad.set_seed"


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output of a model."""

    name: str
    dtype: str  # NumPy's name; the IR's integers are signless and its bool is i1
    shape: tuple[int | str | None, ...]  # None is a dynamic dim with no name
    default: str | None = None  # the key of the weight to use when the caller gives no value
    index_limit: int | None = None  # the values index a table with this many rows
    # Of an input, the module's symbol for each dynamic axis. Axes with one symbol must agree.
    # Without this, the names in `shape` are the symbols.
    symbols: tuple[str | None, ...] | None = field(default=None, compare=False, repr=False)
    # Axes on which an input of size 1 may be repeated until it agrees.
    stretchable: tuple[int, ...] = field(default=(), compare=False, repr=False)
    # Of an output: the module adds leading 1s, and gives the rank as one more result at the end.
    rank_varies: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Signature:
    entry: str  # the function's name in the module
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    @property
    def result_types(self) -> list[str]:
        """Of the outputs, and of the ranks that follow them."""
        ranks = ["int64" for spec in self.outputs if spec.rank_varies]
        return [*(spec.dtype for spec in self.outputs), *ranks]


@dataclass(frozen=True)
class Dispatch:
    """One dispatch that kpad formed."""

    kernel: str  # the exported symbol, which identical dispatches share; "" if IREE generates it
    nodes: tuple[str, ...]  # the model's nodes that it computes, the main one first
    flops: Dim  # in the symbols that `input_dim_name` gives
    operands: tuple[str, ...]  # for a contraction, each operand's shape and padding, in words


@dataclass(frozen=True)
class Program:
    signature: Signature
    target: str  # a name that `kpad.targets.find_target` takes
    driver: str  # "local", "cuda", "hip", "vulkan" or "metal"
    architecture: str  # "x86_64", "aarch64" or "riscv64"; "" for a GPU
    cpu_features: tuple[str, ...]  # LLVM's names, such as "avx2"
    module: bytes  # IREE's bytecode
    resolved_ir: str  # from before kernel generation, for a later kpad to compile again
    weights: Weights
    dispatches: tuple[Dispatch, ...]  # in program order
    tables: tuple[str, ...] = ()  # weights of which a call reads only a few rows
    vector_bits: int = 0  # the only vector length at which it may run; 0 for any
    description: Target | None = None  # format 1 has none

    def described(self) -> Target:
        """Today's description of its target; or the stored one, if a plug-in is missing."""
        try:
            return find_target(self.target)
        except Error:
            if self.description is None:
                raise
            return self.description


def input_dim_name(position: int, axis: int) -> str:
    """The symbol for a dynamic dim of the entry function's argument."""
    return f"in{position}_{axis}"
