"""Draws steps, among them If, Loop and Scan, whose bodies draw steps in turn."""

from onnx import helper

from . import arithmetic, movement
from .arithmetic import broadcast, combine, either, is_exact, is_number, reduced
from .scopes import (
    BOOL,
    INT,
    MOST_ERROR,
    MOST_MAGNITUDE,
    Size,
    Unfit,
    Value,
    count_ops,
    least,
    most,
    names_read,
    require,
)

MOST_TURNS = 5
MOST_DEPTH = 3
_TRIES = 200


def fill(g, count):
    """Adds steps until `g` has `count` ops, and never more."""
    steps = arithmetic.STEPS | movement.STEPS
    for _ in range(_TRIES):
        if (room := count - count_ops(g.nodes)) <= 0:
            return
        nodes, values = len(g.nodes), len(g.values)
        try:
            if room > 2 and g.depth < MOST_DEPTH and g.chance(0.22):
                results = g.one_of(branch, branch, loop, loop, loop, scan, scan)(g, room - 1)
            else:
                results = g.random.choices(list(steps), list(steps.values()))[0](g)
            for x in [results] if isinstance(results, Value) else results:
                g.offer(x)
            require(count_ops(g.nodes) <= count)
        except Unfit:
            del g.nodes[nodes:], g.values[values:]


def _graph(body, inputs, results):
    """A body hands back only what its own nodes give, and each of those once."""
    outputs = [body.op("Identity", [x], body.like(x)) for x in results]
    declared = [[x.declared() for x in values] for values in (inputs, outputs)]
    return helper.make_graph(body.nodes, body.new_name(), *declared)


def _condition(g):
    if g.chance(0.5):
        return g.pick(BOOL, lambda x: not x.rank)
    x = g.pick(where=lambda x: is_number(x) and is_exact(x))
    if x.rank:
        require(x.dtype == INT or all(map(least, x.shape)))
        x = reduced(g, x, "ReduceSum" if x.dtype == INT else "ReduceMax", list(range(x.rank)), 0)
    limit = g.constant(g.one_of(1, 2, 3) if x.dtype == INT else 1.5, x.dtype)
    return g.op(g.one_of("Less", "Greater"), [x, limit], g.computed((), 1, 0, BOOL))


def _counterpart(arm, other):
    return arm.pick(other.dtype, lambda x: x.rank == other.rank)


def branch(g, room):
    condition, first, second = _condition(g), g.body(), g.body()
    for arm in (first, second):
        fill(arm, g.random.randint(0, min(room // 2, 6)))
    firsts = first.loose_ends()[:2] or [first.pick()]
    seconds = [_counterpart(second, a) for a in firsts]
    for b in [x for x in second.loose_ends() if x not in seconds][:2]:
        firsts.append(_counterpart(first, b))
        seconds.append(b)
    results = []
    for a, b in zip(firsts, seconds, strict=True):
        shape = [
            p if p == q else Size(min(least(p), least(q)), max(most(p), most(q)))
            for p, q in zip(a.shape, b.shape, strict=True)
        ]
        results.append(either(g, shape, a, b))
    arms = {"then_branch": _graph(first, [], firsts), "else_branch": _graph(second, [], seconds)}
    return g.op("If", [condition], results, **arms)


def _state_for(g, x):
    """Its bounds must hold for every iteration's result too."""
    magnitude = min(4 * max(x.magnitude, 1), MOST_MAGNITUDE[x.dtype])
    error = 0 if x.dtype in (INT, BOOL) else min(max(2 * x.error, MOST_ERROR / 8), MOST_ERROR)
    return g.like(x, magnitude=magnitude, error=error)


def _next_state(body, state):
    """Mostly it depends on the old state. It may also be that, another state, or an outer value."""
    if state.name not in names_read(body.nodes) and body.chance(0.7):
        other = body.pick(state.dtype, lambda x: broadcast(x.shape, state.shape) == state.shape)
        new = combine(body, state, other)
    else:
        new = body.pick(state.dtype, lambda x: x.shape == state.shape)
    return body.within(new, state.magnitude, state.error)


def _rows(g, body, states):
    """Values to stack, whose sizes are the same in every iteration."""
    outer = {dim for x in g.values for dim in x.shape}

    def is_steady(x):
        return all(isinstance(dim, int) or dim in outer for dim in x.shape)

    rows = [x for x in body.loose_ends() if is_steady(x) and x not in states][:2]
    if not (rows or states) or g.chance(0.2):
        rows.append(body.pick(where=is_steady))
    return rows


def loop(g, room):
    initial = [g.pick() for _ in range(g.one_of(0, 1, 1, 1, 2, 2, 3))]
    states = [_state_for(g, x) for x in initial]
    grows = bool(states and states[0].rank and g.chance(0.2))
    if grows:
        axis = g.random.randrange(states[0].rank)
        piece = movement.joined(g, initial[0], axis)
        start, more = initial[0].shape[axis], MOST_TURNS * most(piece.shape[axis])
        shape = initial[0].resized(axis, Size(least(start), most(start) + more))
        states[0] = either(g, shape, states[0], piece)
    turn, going = g.computed((), MOST_TURNS, 0, INT), g.computed((), 1, 0, BOOL)
    body = g.body(turn, *states)
    fill(body, g.random.randint(1, min(room, 9)))
    new = [_next_state(body, state) for state in states]
    if grows:
        new[0] = body.op("Concat", [new[0], piece], body.like(states[0]), axis=axis)
    rows = _rows(g, body, new)

    limit, turns = g.one_of((2, 2), (3, 3), (MOST_TURNS, MOST_TURNS), *[(None, None)] * 3)
    if limit is None:
        limit = g.pick(INT, lambda x: not x.rank and x.magnitude <= MOST_TURNS)
        turns = Size(0, MOST_TURNS)
    starts, goes_on = g.one_of(None, True), going
    if g.chance(0.35):
        starts, goes_on = g.one_of(True, g.pick(BOOL, lambda x: not x.rank)), _condition(body)
        turns = Size(min(least(turns), starts is True), MOST_TURNS)
    lasts = [g.like(state) for state in states]
    stacks = [g.like(row, shape=(turns, *row.shape)) for row in rows]
    graph = _graph(body, [turn, going, *states], [goes_on, *new, *rows])
    g.op("Loop", [limit, starts, *initial], [*lasts, *stacks], body=graph)
    return [*lasts, *(_with_sizes_of_rows(g, stack) for stack in stacks)]


def _with_sizes_of_rows(g, stack):
    """ONNX does not say what sizes a stack of no rows has, unless they are static."""
    if least(stack.shape[0]) or all(isinstance(dim, int) for dim in stack.shape[1:]):
        return stack
    shape = g.shape_tensor(stack.shape[1:])
    count = g.op("Shape", [stack], g.like(shape, shape=(1,)), end=1)
    shape = g.op("Concat", [count, shape], g.like(shape), axis=0)
    return g.moved("Reshape", [stack, shape], stack.shape, allowzero=1)


def scan(g, room):
    """ONNX Runtime refuses to scan an empty axis."""
    first, axis = g.pick_axis(dim=lambda size: least(size) and most(size) <= 128)
    length = first.shape[axis]
    scanned = [(first, axis)]
    if g.chance(0.3):
        scanned.append(g.pick_axis(dim=lambda size: size == length))
    initial = [g.pick() for _ in range(g.one_of(0, 1, 1, 2))]
    states = [_state_for(g, x) for x in initial]
    slices = [g.like(x, shape=x.resized(axis)) for x, axis in scanned]
    body = g.body(*states, *slices)
    fill(body, g.random.randint(1, min(room, 9)))
    new = [_next_state(body, state) for state in states]
    rows = _rows(g, body, new)
    axes = [g.one_of(0, g.random.randint(0, row.rank)) for row in rows]
    stacks = [
        g.like(row, shape=(*row.shape[:axis], length, *row.shape[axis:]))
        for row, axis in zip(rows, axes, strict=True)
    ]
    settings = {
        "scan_input_axes": [axis for _, axis in scanned],
        "scan_input_directions": [g.one_of(0, 0, 1) for _ in scanned],
        "scan_output_axes": axes,
        "scan_output_directions": [g.one_of(0, 0, 1) for _ in rows],
    }
    return g.op(
        "Scan",
        [*initial, *(x for x, _ in scanned)],
        [*(g.like(state) for state in states), *stacks],
        body=_graph(body, [*states, *slices], [*new, *rows]),
        num_scan_inputs=len(scanned),
        **{name: values for name, values in settings.items() if values},
    )
