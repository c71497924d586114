"""Control flow and index arithmetic for a kernel's body.

Indices are symbolic `Dim`s, so that reshapes cancel and strides can be read off. Each is
computed once, in the outermost loop that it depends on.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import arith, scf, vector

from kpad.kernels.values import Arithmetic, is_vector
from kpad.symbolic import (
    Atom,
    Dim,
    Expr,
    from_terms,
    is_at_most,
    is_nonnegative,
    minimum,
    symbol,
    symbols_of,
    terms_of,
)

Values: TypeAlias = list[ir.Value]
Condition: TypeAlias = bool | ir.Value


@dataclass(frozen=True)
class Lanes:
    """The elements that are computed side by side. At least one is active."""

    width: int
    count: Dim  # the active ones are among this many at the start
    mask: ir.Value | None = None

    @property
    def name(self) -> str:
        return f"lane{self.width}"

    @property
    def index(self) -> Dim:
        return symbol(self.name, self.width) if self.width > 1 else 0


SCALAR = Lanes(1, 1)


@dataclass
class _Scope:
    op: ir.Operation | None  # None where nothing may be hoisted out
    known: dict[Hashable, ir.Value] = field(default_factory=dict)


class Builder(Arithmetic):
    def __init__(self, entry: ir.Block) -> None:
        super().__init__(entry)
        self._scopes = [_Scope(None)]
        self._symbols: dict[str, tuple[ir.Value, int]] = {}  # the value, and its scope's depth
        self._numbers = itertools.count()

    def define(self, name: str, value: ir.Value) -> None:
        self._symbols[name] = value, len(self._scopes) - 1

    def name(self, value: ir.Value, limit: Dim | None = None) -> Expr:
        """A symbol for an index that is not negative."""
        self.define(name := f"t{next(self._numbers)}", value)
        return symbol(name, limit)

    def let(self, dim: Dim, limit: Dim | None = None) -> Dim:
        """Hides the structure of a dim that is not negative, to keep later expressions short."""
        return dim if isinstance(dim, int) else self.name(self.index(dim), limit)

    def opaque(self, dim: Dim) -> Dim:
        """Like `let`, but hidden from LLVM too, which may else recompute it in an inner loop."""
        if isinstance(dim, int):
            return dim
        i64 = ir.IntegerType.get_signless(64)
        attributes = {"asm_string": ir.StringAttr.get(""), "constraints": ir.StringAttr.get("=r,0")}
        number = arith.index_cast(i64, self.index(dim))
        same = ir.Operation.create("llvm.inline_asm", [i64], [number], attributes).result
        return self.name(arith.index_cast(self.index_type, same))

    def probe(self, limit: Dim | None = None) -> Expr:
        """A symbol with no value, for reasoning about addresses."""
        return symbol(f"t{next(self._numbers)}", limit)

    def lanes(self, width: int, count: Dim | None = None) -> Lanes:
        whole = Lanes(width, width)
        if width > 1 and whole.name not in self._symbols:
            self._symbols[whole.name] = self.steps(width, 1, self.index_type), 0
        if count is None or count == width:
            return whole
        kind = ir.VectorType.get([width], self.bool_type)
        return Lanes(width, count, vector.create_mask(kind, [self.index(count)]))

    def varying(self, *dims: Dim) -> set[str]:
        """The symbols that differ from lane to lane."""
        names = symbols_of(*dims) & self._symbols.keys()
        return {name for name in names if is_vector(self._symbols[name][0])}

    def remember(
        self, key: Hashable, compute: Callable[[], ir.Value], needs: Sequence[Dim] | None = None
    ) -> ir.Value:
        """Computes a value once. If it `needs` only some dims, that is done outside other loops."""
        for scope in reversed(self._scopes):
            if key in scope.known:
                return scope.known[key]
        scopes, depth = self._scopes, len(self._scopes) - 1
        needed = depth if needs is None else self._depth_of(*needs)
        while depth > needed and scopes[depth].op is not None:
            depth -= 1
        if depth == len(scopes) - 1:
            value = compute()
        else:
            self._scopes = scopes[: depth + 1]
            with ir.InsertionPoint(scopes[depth + 1].op):
                value = compute()
            self._scopes = scopes
        scopes[depth].known[key] = value
        return value

    def index(self, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return self.constant(dim, self.index_type)
        return self.remember(dim, lambda: self._sum(dim), [dim])

    def less(self, left: Dim, right: Dim) -> Condition:
        if is_at_most(left + 1, right) or is_at_most(right, left):
            return is_at_most(left + 1, right)
        return self.compare_integers(arith.CmpIPredicate.slt, self.index(left), self.index(right))

    def all_of(self, conditions: Iterable[Condition]) -> Condition:
        unknown = [condition for condition in conditions if condition is not True]
        if any(condition is False for condition in unknown):
            return False
        return reduce(lambda a, b: self.apply("arith.andi", a, b), unknown) if unknown else True

    def any_of(self, conditions: Iterable[Condition]) -> Condition:
        unknown = [condition for condition in conditions if condition is not False]
        if any(condition is True for condition in unknown):
            return True
        return reduce(lambda a, b: self.apply("arith.ori", a, b), unknown) if unknown else False

    def fold(
        self, stop: Dim, values: Values, body: Callable[[Dim, Values], Values], start: Dim = 0
    ) -> Values:
        """A loop that carries `values`."""
        if stop - start == 0 or (isinstance(stop - start, int) and is_at_most(stop, start)):
            return values
        if stop - start == 1:
            return body(start, values)
        loop = scf.ForOp(self.index(start), self.index(stop), self.index(1), values)
        with self._inside(loop.body, loop.operation):
            scf.YieldOp(body(self.name(loop.induction_variable, stop), list(loop.inner_iter_args)))
        return list(loop.results)

    @contextmanager
    def loop(self, stop: Dim, start: Dim = 0) -> Iterator[Dim]:
        if stop - start == 1:
            yield start
            return
        loop = scf.ForOp(self.index(start), self.index(stop), self.index(1))
        with self._inside(loop.body, loop.operation):
            yield self.name(loop.induction_variable, stop)
            scf.YieldOp([])

    @contextmanager
    def barrier(self) -> Iterator[None]:
        """What is computed inside stays inside, as what reads scratch memory must."""
        self._scopes.append(_Scope(None))
        yield
        self._scopes.pop()

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        if condition is True:
            yield
            return
        branch = scf.IfOp(self.constant(0, self.bool_type) if condition is False else condition)
        with self._inside(branch.then_block, None):
            yield
            scf.YieldOp([])

    def choose(self, condition: Condition, then: Callable[[], Values], otherwise: Values) -> Values:
        if isinstance(condition, bool):
            return then() if condition else otherwise
        branch = scf.IfOp(condition, [value.type for value in otherwise], has_else=True)
        with self._inside(branch.then_block, None):
            scf.YieldOp(then())
        with ir.InsertionPoint(branch.else_block):
            scf.YieldOp(otherwise)
        return list(branch.results)

    def switch(self, number: Dim, cases: Iterable[int], body: Callable[[int], None]) -> None:
        """Generates `body` for each case. `number` must be one of them."""
        first, *others = [number] if isinstance(number, int) else cases
        if not others:
            return body(first)
        equal = self.compare_integers(arith.CmpIPredicate.eq, self.index(number), self.index(first))
        branch = scf.IfOp(equal, has_else=True)
        with self._inside(branch.then_block, None):
            body(first)
            scf.YieldOp([])
        with self._inside(branch.else_block, None):
            self.switch(number, others, body)
            scf.YieldOp([])
        return None

    def fold_vectors(
        self,
        size: Dim,
        width: int,
        values: Values,
        body: Callable[[Dim, Lanes, Values], Values],
        within: tuple[Dim, Dim] | None = None,
    ) -> Values:
        """Walks [0, size) in vectors, or those of them `within` a range of vector numbers.

        `body` gets the index of the first lane. The last vector is masked if it must be.
        """
        whole, rest = size // width, size % width
        first, stop = within or (0, whole)

        def full(number: Dim, carried: Values) -> Values:
            return body(number * width, self.lanes(width), carried)

        values = self.fold(minimum(stop, whole), values, full, first)
        if rest == 0:
            return values
        tests = [self.less(0, rest)]
        if within:
            tests += [self.less(whole, stop), self.less(first, whole + 1)]
        return self.choose(
            self.all_of(tests),
            lambda: body(self.let(whole) * width, self.lanes(width, rest), values),
            values,
        )

    def each_vector(
        self,
        size: Dim,
        width: int,
        body: Callable[[Dim, Lanes], None],
        within: tuple[Dim, Dim] | None = None,
    ) -> None:
        def step(start: Dim, lanes: Lanes, nothing: Values) -> Values:
            body(start, lanes)
            return nothing

        self.fold_vectors(size, width, [], step, within)

    @contextmanager
    def _inside(self, block: ir.Block, hoist_before: ir.Operation | None) -> Iterator[None]:
        self._scopes.append(_Scope(hoist_before))
        with ir.InsertionPoint(block):
            yield
        self._scopes.pop()

    def _depth_of(self, *dims: Dim) -> int:
        return max((self._symbols[name][1] for name in symbols_of(*dims)), default=0)

    def _sum(self, dim: Expr) -> ir.Value:
        """Adds the constant last, where it becomes a displacement, and outer terms first."""

        def lateness(term: tuple[tuple[Atom, ...], int]) -> tuple[bool, int]:
            return not term[0], self._depth_of(from_terms([term]))

        *others, last = sorted(terms_of(dim), key=lateness)
        if others:
            parts = self.index(from_terms(others)), self.index(from_terms([last]))
            return self.apply("arith.addi", *parts)
        atoms, factor = last
        factors = [*map(self._atom, atoms), *[self.index(factor)] * (factor != 1)]
        return reduce(lambda a, b: self.apply("arith.muli", a, b), factors)

    def _atom(self, atom: Atom) -> ir.Value:
        if not atom.args:
            return self._symbols[atom.text][0]
        return self.remember(atom, lambda: self._function(atom), atom.args)

    def _function(self, atom: Atom) -> ir.Value:
        a, b = map(self.index, atom.args)
        if atom.kind == "broadcast":
            return self.select(self.compare_integers(arith.CmpIPredicate.eq, a, 1), b, a)
        if atom.kind != "floordiv":
            return self.apply(f"arith.{atom.kind}si", a, b)
        divisor = atom.args[1]
        if isinstance(divisor, int) and divisor.bit_count() == 1:
            return self.apply("arith.shrsi", a, divisor.bit_length() - 1)
        name = "arith.divui" if is_nonnegative(atom.args[0]) else "arith.floordivsi"
        return self.apply(
            name, a, b if isinstance(divisor, int) else self.apply("arith.maxsi", b, 1)
        )
