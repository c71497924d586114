"""If, Loop and Scan."""

from collections.abc import Sequence

import onnx_ir

from kpad.frontend.control_flow import scan_settings, trip_count
from kpad.frontend.facts import fact_of
from kpad.lowering import loops, views
from kpad.lowering.builder import Builder
from kpad.lowering.rules import Call, lowers
from kpad.lowering.scalars import BOOL, constant
from kpad.lowering.tensors import Tensor, filled, natural


def _like(values: Sequence[onnx_ir.Value]) -> list[Tensor]:
    facts = [fact_of(value) for value in values]
    return [filled(0, fact.dtype or BOOL, fact.shape or ()) for fact in facts]


@lowers("If")
def _if(b: Builder, op: Call) -> list[Tensor]:
    like = _like(op.node.outputs)
    arms = [
        lambda: op.run_body(op.attr("then_branch"), [])[: len(like)],
        lambda: op.run_body(op.attr("else_branch"), [])[: len(like)],
    ]
    return loops.branch(b, loops.read_only_element(b, op[0]), arms, like)


@lowers("Loop")
def _loop(b: Builder, op: Call) -> list[Tensor]:
    body, initial = op.attr("body"), [op[position] for position in range(2, len(op.facts))]
    content = fact_of(body.inputs[0]).content
    assert content is not None
    iteration, inside, after = content.flat[0], _like(body.inputs[2:]), _like(op.node.outputs)

    def step(state: list[Tensor]) -> list[Tensor]:
        return op.run_body(body, [None, None, *state])

    count = trip_count(op)
    if count is None:
        limit = op.dims(0)[0] if op.has(0) else None
        starts = loops.read_only_element(b, op[1]) if op.has(1) else constant(True, BOOL)
        done, state = loops.repeat_while(
            b, iteration, limit, starts, initial, step, inside, after[: len(initial)]
        )
        if len(after) == len(initial):
            return state
        # Scan outputs need their room beforehand, so the first run has only counted the steps.
        for stack in after[len(initial) :]:
            b.sizes.bind(count := stack.shape[0], done.value)
    assert count is not None
    return loops.repeat(b, iteration, count, initial, lambda s: step(s)[1:], inside, after)


@lowers("Scan")
def _scan(b: Builder, op: Call) -> list[Tensor]:
    body, scanned = op.attr("body"), op.attr("num_scan_inputs")
    carried, iteration = len(op.facts) - scanned, op.fresh()
    axes = scan_settings(op, "scan_input_axes", scanned)
    sequences = [_axis_first(x, axis) for x, axis in zip(op.inputs[carried:], axes, strict=True)]
    count = sequences[0].shape[0]
    for x in sequences:
        b.sizes.require_equal(x.shape[0], count, "its scan inputs differ in length")
    directions = scan_settings(op, "scan_input_directions", scanned)

    def step(state: list[Tensor]) -> list[Tensor]:
        places = [count - 1 - iteration if backwards else iteration for backwards in directions]
        rows = [views.row(b, x, place) for x, place in zip(sequences, places, strict=True)]
        return op.run_body(body, [*state, *rows])

    after, stacked = _like(op.node.outputs), len(body.outputs) - carried
    axes = scan_settings(op, "scan_output_axes", stacked)
    after[carried:] = map(_axis_first, after[carried:], axes)
    results = loops.repeat(
        b, iteration, count, op.inputs[:carried], step, _like(body.inputs[:carried]), after
    )
    settings = zip(axes, scan_settings(op, "scan_output_directions", stacked), strict=True)
    for place, (axis, backwards) in zip(range(carried, len(after)), settings, strict=False):
        x = views.reverse(b, results[place], [0]) if backwards else results[place]
        order = list(range(1, x.rank))
        order.insert(axis % x.rank, 0)
        results[place] = views.permute(x, order)
    return results


def _axis_first(x: Tensor, axis: int) -> Tensor:
    axis %= x.rank
    return views.permute(x, [axis, *(other for other in natural(x.rank) if other != axis)])
