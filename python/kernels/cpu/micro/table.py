"""What a micro-kernel is, and how one is chosen.

A micro-kernel multiplies one step of k into a tile of sums that stay in registers. The planner
reads its class, and writes its name in the kernel's tag. The matmul's loop nest makes an instance
for each tile, and does all of the loading and storing itself.
"""

from collections.abc import Callable
from typing import ClassVar, Literal, TypeAlias, TypeVar

from iree.compiler import ir

from kpad.base.errors import Error
from kpad.base.symbolic import Dim
from kpad.encodings import Layout
from kpad.encodings.formats import (
    BF16,
    WORD,
    Format,
    Grouped,
    Paired,
    QuantizedRows,
    Records,
    Rotated,
)
from kpad.encodings.kernel_tag import KernelTag
from kpad.encodings.parameters import admit, is_users_name, unregistered
from kpad.kernels.core.builder import Builder, Values

# What reaches the instruction, after any widening. "int8" is bytes times bytes. "int4" is signed
# bytes times codes from 0 to 15, in sums of at most 32 products. "paired" is f32 in paired formats.
# "records" is any left operand times panels in a user's format.
Operands: TypeAlias = Literal["f32", "bf16", "int8", "int4", "paired", "records"]
# One operand of the instruction. Most instructions take it in a single register.
Factor: TypeAlias = Values

_SIGN_BITS = -0x7F7F7F80  # 0x80808080


class MicroKernel:
    """A row of the table is a subclass. An instance emits the products of one tile.

    An instruction that gives each column one 32-bit lane of a register needs only `prepare` and
    `add`. One that arranges its sums in another way replaces `columns`, `sums` and `multiply`
    instead of `add`.
    """

    name: ClassVar[str]  # tags hold it, and so artifacts do
    operands: ClassVar[tuple[Operands, ...]]
    k_step: ClassVar[int]  # elements of k in a word; the weights' `k_tile`, if it is above 1
    speed: ClassVar[float]  # multiply-adds for each instruction and 32-bit lane
    architecture: ClassVar[str] = ""  # "" if it runs on any
    extension: ClassVar[str] = ""  # the target must list it in `VectorUnit.instructions`
    is_scalable: ClassVar[bool] = False  # whether it also works in scalable registers
    widens: ClassVar[bool] = False  # whether `prepare` makes two registers of 16-bit lanes

    @classmethod
    def runs_on(cls, machine: KernelTag) -> bool:
        """Whether the machine that a tag records has the instruction."""
        return (
            cls.architecture in ("", machine.architecture)
            and cls.extension in ("", *machine.instructions.split(","))
            and (cls.is_scalable or not machine.scalable)
        )

    @classmethod
    def why_incomplete(cls) -> str:
        """Says what a user's subclass lacks, or returns ""."""
        if not set(cls.operands) <= {"f32", "bf16", "int8", "int4"}:
            return (
                "its operands must be f32, bf16, int8 or int4; for records, subclass RecordKernel"
            )
        has_no_product = cls.add is MicroKernel.add and cls.multiply is MicroKernel.multiply
        return "it must define add or multiply" if has_no_product else ""

    @classmethod
    def reads(cls, weights: Layout) -> bool:
        """Whether the weights' words are as long as its own."""
        return weights.format.tiled(cls.k_step) == weights.format

    @classmethod
    def tile_rows(cls, rows: int, unpacks: bool) -> int:
        """The height of its tile, where the registers have room for `rows` rows of f32 sums.

        `unpacks` says that each byte of the weights holds several codes.
        """
        return rows

    @classmethod
    def copies(cls, weights: Format) -> bool:
        """Whether it reads these codes from a widened copy of their block, if it has many rows."""
        if isinstance(weights, Rotated):
            takes_bytes = "int8" in cls.operands and cls.k_step == WORD and not cls.widens
            return weights.has_factors and takes_bytes
        return isinstance(weights, Grouped) and weights.expects_many_rows and cls.k_step == 1

    @classmethod
    def takes_signs(cls, left_signed: bool, right_signed: bool) -> bool:
        """Whether it multiplies bytes of these signs. If not, the caller uses `flip_signs`."""
        return True

    def __init__(
        self,
        b: Builder,
        rows: int,
        vectors: int,
        left_signed: bool = True,
        right_signed: bool = True,
    ) -> None:
        """The tile has `rows` rows, and is `vectors` registers of sums wide."""
        self.b, self.rows, self.vectors = b, rows, vectors
        self.left_signed, self.right_signed = left_signed, right_signed

    @property
    def word(self) -> ir.Type:
        """The scalar that holds one step of a row or a column."""
        return self.b.i32

    @property
    def columns(self) -> list[Dim]:
        """The column of the tile at which each register of weights starts."""
        return [vector * self.b.step for vector in range(self.vectors)]

    def sums(self, start: Callable[[int], ir.Value], loop: Callable[[Values], Values]) -> Values:
        """Runs `loop` on new accumulators, and returns the tile's vectors in row-major order.

        `start(row)` is what each of a row's vectors starts from, and is the same in all lanes.
        """
        return loop([start(row) for row in range(self.rows) for _ in range(self.vectors)])

    def scaled_sums(
        self,
        start: Callable[[int], ir.Value],
        loop: Callable[[Values], Values],
        factors: Callable[[], Values],
    ) -> Values:
        """`sums` of 32 products with 4-bit codes, each times its column's small whole factor."""
        sums = self.sums(start, loop)
        pairs = zip(sums, factors() * self.rows, strict=True)
        return [self.b.apply("arith.muli", *pair) for pair in pairs]

    def step(
        self,
        accumulators: Values,
        left: Callable[[int], ir.Value],
        right: Callable[[int], ir.Value],
    ) -> Values:
        """`left(row)` loads a word, and `right(n)` a register of words from `columns[n]` on."""
        return self.multiply(
            accumulators,
            lambda row: self.prepare(left(row), self.left_signed),
            lambda n: self.prepare(right(n), self.right_signed),
        )

    def multiply(
        self, accumulators: Values, left: Callable[[int], Factor], right: Callable[[int], Factor]
    ) -> Values:
        """The outer product. The weights stay in registers while the rows pass by."""
        columns, totals, updated = list(map(right, range(self.vectors))), iter(accumulators), []
        for row in range(self.rows):
            factor = left(row)
            updated += [self.add(next(totals), factor, column) for column in columns]
        return updated

    def flip_signs(self, words: ir.Value) -> ir.Value:
        """Flips the top bit of each byte, which adds or subtracts 128."""
        return self.b.apply("arith.xori", self.b.splat(words, self.b.width), _SIGN_BITS)

    def prepare(self, words: ir.Value, signed: bool) -> Factor:
        """Turns a row's word, or a register of the columns' words, into an operand."""
        return [self.b.splat(words, self.b.width)]

    def add(self, total: ir.Value, left: Factor, right: Factor) -> ir.Value:
        """Adds the dot product of the two words in each lane to that lane of `total`."""
        raise NotImplementedError


_TABLE: dict[str, type[MicroKernel]] = {}
_USERS: dict[str, type[MicroKernel]] = {}  # The planner takes these only by name.
_Row = TypeVar("_Row", bound=type[MicroKernel])


def register(micro: _Row) -> _Row:
    assert micro.name not in _TABLE, f"two micro-kernels are named {micro.name}"
    _TABLE[micro.name] = micro
    return micro


def register_micro_kernel(micro: _Row) -> _Row:
    """A class decorator that lets a user's encoding choose the micro-kernel by its name."""
    name = admit(micro, MicroKernel, "a micro-kernel")
    if missing := [key for key in ("operands", "k_step", "speed") if not hasattr(micro, key)]:
        raise Error(f"{name} must define {' and '.join(missing)}")
    if type(micro.k_step) is not int or micro.k_step < 1:
        raise Error(f"{name}: k_step must be a positive integer")
    if problem := micro.why_incomplete():
        raise Error(f"{name}: {problem}")
    _USERS[name] = micro
    return micro


def micro_kernel_named(name: str) -> type[MicroKernel]:
    if name in _USERS:
        return _USERS[name]
    if is_users_name(name):
        raise ValueError(unregistered("micro-kernel", name))
    if name not in _TABLE:
        raise ValueError(f"there is no micro-kernel '{name}'; kpad has {', '.join(_TABLE)}")
    return _TABLE[name]


def best_micro_kernel(
    operands: Operands, machine: KernelTag, depth: int | None = None, weights: Layout | None = None
) -> type[MicroKernel] | None:
    """The fastest for these operands on the machine that a tag records. bf16 may have none.

    `depth` is the length of the innermost k loop, where that may end in part of a step. `weights`
    is given where they are laid out already.
    """

    def cost(micro: type[MicroKernel]) -> float:
        if depth is None:
            return 1 / micro.speed
        # A partial step is gathered, at about one more instruction for each of its elements.
        gathered = micro.k_step if depth % micro.k_step else 0
        return -(-depth // micro.k_step) * micro.k_step / micro.speed + gathered

    able = (m for m in _TABLE.values() if operands in m.operands and m.runs_on(machine))
    return min((m for m in able if weights is None or m.reads(weights)), key=cost, default=None)


def operands_in(left: Layout, right: Layout, sums_integers: bool) -> Operands:
    """`operands_of`, for layouts that are final. bf16 that is not in pairs is widened."""
    operands = operands_of(left.format, right.format, sums_integers)
    return "f32" if operands == "bf16" and not right.k_tile else operands


def operands_of(activations: Format, weights: Format, sums_integers: bool) -> Operands:
    """What a matmul whose operands are stored so gives to its micro-kernel."""
    if isinstance(weights, Grouped) and isinstance(activations, QuantizedRows):
        return "int4" if weights.byte_bits <= 4 else "int8"
    if isinstance(weights, Records):
        return "records"
    if isinstance(weights, Paired):
        return "paired"
    if sums_integers:
        return "int8"
    return "bf16" if activations == weights.tiled(0) == BF16 else "f32"
