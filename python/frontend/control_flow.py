"""Simplifies the bodies of If, Loop and Scan, and derives the shapes of their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir

from kpad.frontend.facts import Fact, Op, Shape, Unsupported, as_objects, constant_fact, fact_of
from kpad.frontend.graphs import detach
from kpad.frontend.inference import Inference
from kpad.symbolic import Dim, maximum

CONTROL_FLOW = ("If", "Loop", "Scan")


def is_true(fact: Fact | None) -> bool:
    """Whether a loop's condition is absent or a constant that holds."""
    return fact is None or (fact.tensor is not None and bool(fact.tensor.numpy().all()))


def trip_count(op: Op) -> Dim | None:
    """How often a Loop runs, unless a condition can end it."""
    starts = not op.has(1) or is_true(op.fact(1))
    if op.has(0) and starts and is_true(fact_of(op.attr("body").outputs[0])):
        return maximum(op.dims(0)[0], 0)
    return None


def scan_settings(op: Op, name: str, count: int) -> list[int]:
    """The axes or directions of a Scan's inputs or outputs."""
    settings = list(op.attr(name) or [0] * count)
    if len(settings) != count:
        raise op.error(f"{name} has {len(settings)} entries, not {count}")
    return settings


@dataclass
class ControlFlow:
    op: Op
    inference: Inference
    simplify: Callable[[onnx_ir.Graph], None]

    def __post_init__(self) -> None:
        self._is_outer = self.inference.known_so_far()

    def results(self) -> list[Fact]:
        facts = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[self.op.kind]()
        if len(facts) < len(self.op.node.outputs):
            raise self.op.error("it has more outputs than its body gives")
        return facts[: len(self.op.node.outputs)]

    def _if(self) -> list[Fact]:
        branches = [self.op.attr("then_branch"), self.op.attr("else_branch")]
        if None in branches or len(branches[0].outputs) != len(branches[1].outputs):
            raise self.op.error("it needs two branches with as many outputs as each other")
        for branch in branches:
            self.simplify(branch)
        results = []
        for pair in zip(*(branch.outputs for branch in branches), strict=True):
            first, second = map(fact_of, pair)
            if len(_shape_of(first)) != len(_shape_of(second)):
                raise Unsupported(
                    "its branches give different ranks, so its condition must follow from "
                    "constants and fixed shapes",
                    self.op.node.inputs[0],
                )
            dims = self._paired_dims(first, second, "from one branch to the other")
            shape = (a if a == b and self._is_outer(a) else self.op.fresh() for a, b in dims)
            results.append(Fact(first.dtype, tuple(shape)))
        return results

    def _loop(self) -> list[Fact]:
        op, declared = self.op, self._body(len(self.op.facts)).inputs
        step, going = ((1,) if value.shape == [1] else () for value in declared[:2])
        before = [
            Fact(onnx_ir.DataType.INT64, step, content=as_objects([op.fresh()], step)),
            constant_fact(onnx_ir.Tensor(np.full(going, True))),
        ]
        state, stacked = self._settle(before, range(2, len(op.facts)), [], first_output=1)
        count = trip_count(op)
        count = op.fresh() if count is None else count
        return [*state, *(self._stacked(fact, 0, count) for fact in stacked)]

    def _scan(self) -> list[Fact]:
        op, scanned = self.op, self.op.attr("num_scan_inputs", 0)
        self._body(len(op.facts))
        carried = len(op.facts) - scanned
        if scanned < 1 or carried < 0:
            raise op.error(f"it cannot scan {scanned} of its {len(op.facts)} inputs")
        elements, lengths = [], []
        for position, axis in enumerate(scan_settings(op, "scan_input_axes", scanned), carried):
            shape = list(op.shape(position))
            lengths.append(shape.pop(op.axis(axis, len(shape))))
            elements.append(Fact(op.fact(position).dtype, tuple(shape)))
        state, stacked = self._settle([], range(carried), elements, first_output=0)
        axes = scan_settings(op, "scan_output_axes", len(stacked))
        return [*state, *map(self._stacked, stacked, axes, [lengths[0]] * len(axes))]

    def _body(self, inputs: int) -> onnx_ir.Graph:
        body: onnx_ir.Graph | None = self.op.attr("body")
        if body is None or len(body.inputs) != inputs:
            raise self.op.error(f"it needs a body with {inputs} inputs")
        return body

    def _settle(
        self, before: list[Fact], carried: Sequence[int], after: list[Fact], first_output: int
    ) -> tuple[list[Fact], list[Fact]]:
        """The facts of the final state, and of the body's other outputs.

        A carried size is taken to stay as it starts, until simplifying a copy of the body under
        that assumption shows that it changes. That is remembered, or an inner loop would find it
        out again in each trial of each loop around it, in exponential time.
        """
        op, body = self.op, self.op.attr("body")
        if len(body.outputs) < first_output + len(carried):
            raise op.error("its body does not return every value that it carries")
        key = (op.node.name, *(value.name for value in op.node.outputs))
        changing = self.inference.changing_axes.setdefault(key, set())
        state = []
        for place, position in enumerate(carried):
            dims = enumerate(op.shape(position))
            shape = tuple(op.fresh() if (place, axis) in changing else dim for axis, dim in dims)
            state.append(Fact(op.fact(position).dtype, shape))
        while True:
            trial = body.clone(allow_outer_scope_values=True)
            for value, fact in zip(trial.inputs, [*before, *state, *after], strict=True):
                self.inference.record(value, fact)
            self.simplify(trial)
            outputs = [fact_of(value) for value in trial.outputs[first_output:]]
            shapes = [fact.shape for fact in state]
            try:
                state = list(map(self._widened, state, outputs))
            except Unsupported:
                self._adopt(trial)  # so that its own unsupported nodes can be named
                raise
            if shapes == [fact.shape for fact in state]:
                self._adopt(trial)
                return list(map(self._seen_from_outside, state)), outputs[len(state) :]
            detach(trial)
            for place, fact in enumerate(state):
                dims = enumerate(_shape_of(fact))
                changing.update((place, axis) for axis, dim in dims if not self._is_outer(dim))

    def _adopt(self, body: onnx_ir.Graph) -> None:
        detach(self.op.attr("body"))
        self.op.node.attributes["body"] = onnx_ir.AttrGraph("body", body)

    def _widened(self, assumed: Fact, found: Fact) -> Fact:
        dims = self._paired_dims(assumed, found, "from one iteration to the next")
        shape = (a if a == b or not self._is_outer(a) else self.op.fresh() for a, b in dims)
        return Fact(assumed.dtype, tuple(shape))

    def _seen_from_outside(self, fact: Fact) -> Fact:
        shape = (dim if self._is_outer(dim) else self.op.fresh() for dim in _shape_of(fact))
        return Fact(fact.dtype, tuple(shape))

    def _stacked(self, element: Fact, axis: int, count: Dim) -> Fact:
        shape = list(_shape_of(self._seen_from_outside(element)))
        shape.insert(self.op.axis(axis, len(shape) + 1), count)
        return Fact(element.dtype, tuple(shape))

    def _paired_dims(self, a: Fact, b: Fact, where: str) -> list[tuple[Dim, Dim]]:
        first, second = _shape_of(a), _shape_of(b)
        if a.dtype != b.dtype:
            raise self.op.error(f"a value's type changes {where}: {a.dtype} and {b.dtype}")
        if len(first) != len(second):
            raise Unsupported(f"a value's rank changes {where}")
        return list(zip(first, second, strict=True))


def _shape_of(fact: Fact) -> Shape:
    if fact.shape is None or fact.dtype is None:
        raise Unsupported("its body returns something other than a tensor of known rank")
    return fact.shape
