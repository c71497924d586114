"""How a rule is declared: a pattern, and a function that guards it and builds the replacement."""

from __future__ import annotations

import enum
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx_ir as ir

from kpad.fusions.exposure import Exposure

if TYPE_CHECKING:
    from onnxscript.rewriter.pattern import Pattern

# The new value for the root's output, or new values by the old ones that they replace.
Replacement: TypeAlias = ir.Value | Mapping[ir.Value, ir.Value]

_COMMUTATIVE = frozenset({"Add", "Mul", "Max", "Min"})


class Declined(Exception):
    """Raised by a guard. The message says why the graph stays as it is."""


class Stage(enum.Enum):
    """Each stage sweeps the graph once, in this order."""

    NORMALIZE = enum.auto()  # one spelling for what exporters write in several
    RECOGNIZE = enum.auto()  # before FOLD, which would change the constants that identify an op
    FOLD = enum.auto()
    MERGE = enum.auto()
    FUSE = enum.auto()  # last, since no rule looks inside a fused op


class Op:
    """A pattern for a node of one of `kinds`, such as "Mul|Div".

    A string among the inputs binds that value, and `name` binds the node. Later inputs are free,
    except those of Max and Min. Both operand orders of a commutative op match.
    """

    def __init__(self, kinds: str, *inputs: Op | str, name: str | None = None) -> None:
        self.kinds, self.inputs, self.name = kinds, inputs, name

    def __str__(self) -> str:
        return f"{self.kinds}({', '.join(map(str, self.inputs))})" if self.inputs else self.kinds

    def spellings(self) -> Iterator[Op]:
        """The patterns with one kind per node and one operand order that this stands for."""
        choices: list[list[Op | str]] = [
            [x] if isinstance(x, str) else [*x.spellings()] for x in self.inputs
        ]
        for inputs, kind in itertools.product(itertools.product(*choices), self.kinds.split("|")):
            yield Op(kind, *inputs, name=self.name)
            if kind in _COMMUTATIVE and len(inputs) == 2:
                yield Op(kind, *reversed(inputs), name=self.name)

    def match(self, model: ir.Model, node: ir.Node) -> dict[str, Any] | None:
        """What the names of this one spelling are bound to at `node`."""
        if not self._kinds_agree(node):
            return None
        assert node.graph is not None
        found = self._matcher.match(model, node.graph, node, check_nodes_are_removable=False)
        if not found:
            return None
        nodes = set(self._node_names())
        return {k: v.producer() if k in nodes else v for k, v in found.bindings.items()}

    def _kinds_agree(self, node: ir.Node | None) -> bool:
        """Rejects most nodes at a fraction of the matcher's cost."""
        if node is None or node.op_type != self.kinds:
            return False
        return all(
            isinstance(wanted, str) or (value is not None and wanted._kinds_agree(value.producer()))
            for wanted, value in zip(self.inputs, node.inputs, strict=False)
        )

    def _node_names(self) -> Iterator[str | None]:
        yield self.name
        for item in self.inputs:
            if isinstance(item, Op):
                yield from item._node_names()

    @cached_property
    def _matcher(self) -> Pattern:
        from onnxscript.rewriter import pattern  # slow to import

        def build(op: Any, item: Op | str) -> Any:
            if isinstance(item, str):
                return pattern.Var(item)
            return getattr(op, item.kinds)(
                *(build(op, x) for x in item.inputs),
                _outputs=[item.name],
                _allow_other_inputs=item.kinds not in ("Max", "Min"),
            )

        return pattern.Pattern(lambda op: build(op, self))


@dataclass(frozen=True)
class Readers:
    """A pattern for all the nodes of `kinds` whose first input is one value.

    It binds that value as `x` and the nodes as `readers`.
    """

    kinds: str

    def __str__(self) -> str:
        return f"several {self.kinds}(x)"

    def spellings(self) -> Iterator[Readers]:
        yield self

    def match(self, model: ir.Model, node: ir.Node) -> dict[str, Any] | None:
        x, kinds = node.inputs[0], self.kinds.split("|")
        assert x is not None
        readers = [
            user
            for user, index in x.uses()
            if index == 0 and user.op_type in kinds and not user.domain and user.graph is node.graph
        ]
        return {"x": x, "readers": readers} if len(readers) > 1 else None


@dataclass(frozen=True, eq=False)
class Rule:
    stage: Stage
    patterns: tuple[Op | Readers, ...]
    rewrite: Callable[..., Replacement]
    avoids: Exposure

    @property
    def name(self) -> str:
        return self.rewrite.__name__

    @property
    def summary(self) -> str:
        """The docstring's first paragraph, on one line."""
        return " ".join((inspect.getdoc(self.rewrite) or "").split("\n\n")[0].split())


def fusion(
    stage: Stage, *patterns: Op | Readers, avoids: Exposure = Exposure.NONE
) -> Callable[[Callable[..., Replacement]], Rule]:
    """Makes a rule of a function that takes a `Builder` and whatever the pattern binds.

    A rule that rounds otherwise than the graph did says in `avoids` where that must not happen.
    """
    return lambda rewrite: Rule(stage, patterns, rewrite, avoids)
