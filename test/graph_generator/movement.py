"""Steps that move elements or change shapes."""

import math
import operator

from .arithmetic import either, is_exact, is_number
from .scopes import BOOL, FLOAT, INT, Size, derived, least, most, require

END = 2**63 - 1


def is_static(dim):
    return isinstance(dim, int)


def transpose(g):
    x = g.pick(where=lambda x: x.rank > 1)
    order = g.random.sample(range(x.rank), x.rank)
    return g.moved("Transpose", [x], [x.shape[axis] for axis in order], perm=order)


def unsqueeze(g):
    x = g.pick()
    axis = g.random.randint(0, x.rank)
    return g.moved("Unsqueeze", [x, [axis]], (*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(g):
    x, axis = g.pick_axis(dim=lambda size: size == 1)
    return g.moved("Squeeze", [x, [axis]], x.resized(axis))


def flatten(g):
    x = g.pick(where=lambda x: x.rank)
    axis = g.random.randint(0, x.rank)
    shape = [
        part[0] if len(part) == 1 else derived(lambda *sizes: math.prod(sizes), *part)
        for part in (x.shape[:axis], x.shape[axis:])
    ]
    if g.chance(0.3):
        return g.moved("Reshape", [x, [-1]], [derived(operator.mul, *shape)])
    return g.moved("Flatten", [x], shape, axis=axis)


def reshape(g):
    x, axis = g.pick_axis()
    shape = g.random.sample(x.shape, x.rank)
    if is_static(size := x.shape[axis]) and size > 2 and size % 2 == 0:
        shape = x.resized(axis, 2, size // 2)
    return g.moved("Reshape", [x, g.shape_tensor(shape)], shape, allowzero=1)


def expand(g):
    x, other = g.pick(), g.pick(where=lambda x: x.rank)
    shape = (g.one_of(*other.shape), *x.shape)
    if 1 in x.shape:
        shape = x.resized(x.shape.index(1), shape[0])
    return g.moved("Expand", [x, g.shape_tensor(shape)], shape)


def filled(g):
    shape = g.pick(where=lambda x: x.rank).shape
    if g.chance(0.5):
        return g.moved("Expand", [g.noise(()), g.shape_tensor(shape)], shape)
    return g.op("ConstantOfShape", [g.shape_tensor(shape)], g.like(g.constant(0.0), shape=shape))


def tile(g):
    x, axis = g.pick_axis()
    repeats = [2 if n == axis else 1 for n in range(x.rank)]
    return g.moved("Tile", [x, repeats], x.resized(axis, derived(lambda n: 2 * n, x.shape[axis])))


def joined(g, a, axis):
    """A value that can be put beside `a` along `axis`."""
    return g.pick(a.dtype, lambda x: x.rank == a.rank and x.resized(axis) == a.resized(axis))


def concatenate(g):
    a, axis = g.pick_axis()
    parts = [a, *(joined(g, a, axis) for _ in range(g.one_of(1, 1, 2)))]
    size = derived(lambda *sizes: sum(sizes), *(x.shape[axis] for x in parts))
    return g.op("Concat", parts, either(g, a.resized(axis, size), *parts), axis=axis)


def split(g):
    x, axis = g.pick_axis(dim=lambda size: is_static(size) and size > 1)
    first = g.one_of(x.shape[axis] // 2, g.random.randrange(1, x.shape[axis]))
    sizes = [first, x.shape[axis] - first]
    results = [g.like(x, shape=x.resized(axis, size)) for size in sizes]
    return g.op("Split", [x, sizes], results, axis=axis)


def fixed_slice(g):
    x, axis = g.pick_axis()
    start, stop, step = g.one_of(
        (0, 1, 1), (1, END, 1), (0, -1, 1), (-2, END, 1), (0, END, 2), (1, 6, 3), (-1, -END, -1)
    )
    size = derived(lambda n: len(range(n)[start:stop:step]), x.shape[axis])
    shape = x.shape if step < 0 else x.resized(axis, size)
    return g.moved("Slice", [x, [start], [stop], [axis], [step]], shape)


def computed_slice(g):
    """One end is known only in a call, or in an iteration."""
    (x, axis), end = g.pick_axis(), g.pick(INT, lambda x: x.shape in ((), (1,)))
    end = end if end.rank else g.moved("Unsqueeze", [end, [0]], (1,))
    ends = g.one_of([[0], end], [end, [END]])
    return g.moved("Slice", [x, *ends, [axis]], x.resized(axis, Size(0, most(x.shape[axis]))))


def pad(g):
    x, axis = g.pick_axis(where=is_number)
    before, after = g.one_of((1, 0), (0, 2), (1, 1))
    modes = ["constant", *["edge"] * all(map(least, x.shape))]
    modes += ["reflect", "wrap"] * (len(modes) > 1 and least(x.shape[axis]) > 2)
    shape = x.resized(axis, derived(lambda n: n + before + after, x.shape[axis]))
    return g.moved("Pad", [x, [before, after], None, [axis]], shape, mode=g.one_of(*modes))


def triangle(g):
    x = g.pick(where=lambda x: is_number(x) and x.rank > 1)
    return g.moved("Trilu", [x, g.one_of(-1, 0, 1)], x.shape, upper=g.one_of(0, 1))


def resize(g):
    x, axis = g.pick_axis(FLOAT, lambda x: all(map(least, x.shape)))
    scales = [2.0 if n == axis else 1.0 for n in range(x.rank)]
    shape = x.resized(axis, derived(lambda n: 2 * n, x.shape[axis]))
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return g.moved("Resize", [x, None, scales], shape, **options)


def _indices_into(g, size, places):
    return g.op("Mod", [places, least(size)], g.like(places, magnitude=least(size)))


def gather(g):
    x, axis = g.pick_axis(dim=least)
    size = least(x.shape[axis])
    if g.chance(0.5):
        places = _indices_into(g, size, g.pick(INT))
    else:
        places = g.constant(g.numbers.integers(-size, size, g.one_of((), (1,), (3,), (2, 2))))
    return g.moved("Gather", [x, places], x.resized(axis, *places.shape), axis=axis)


def gather_elements(g):
    places, axis = g.pick_axis(INT)
    x = g.pick(where=lambda x: x.rank == places.rank and x.resized(axis) == places.resized(axis))
    require(least(x.shape[axis]))
    places = _indices_into(g, x.shape[axis], places)
    return g.moved("GatherElements", [x, places], places.shape, axis=axis)


def scatter(g):
    """Writes one row of a value into another value, which IREE may do in place."""
    x = g.pick(where=lambda x: is_number(x) and x.rank and least(x.shape[0]))
    require(least((source := joined(g, x, 0)).shape[0]))
    row = g.moved("Slice", [source, [-1], [END]], x.resized(0, 1))
    place = [[g.random.randrange(least(x.shape[0]))]]
    if g.chance(0.5):
        return g.op("ScatterND", [x, place, row], either(g, x.shape, x, row))
    total = g.computed(x.shape, x.magnitude + row.magnitude, x.error + row.error, x.dtype)
    return g.op("ScatterND", [x, place, row], total, reduction="add")


def one_hot(g):
    places, depth = g.pick(INT, lambda x: x.rank), g.one_of(2, 5)
    result = g.like(places, dtype=FLOAT, shape=(*places.shape, depth), magnitude=1)
    return g.op("OneHot", [places, depth, [0.0, 1.0]], result)


def size_of(g):
    x, axis = g.pick_axis()
    if g.chance(0.2):
        return g.op("Size", [x], g.computed((), math.prod(map(most, x.shape)), 0, INT))
    shape = g.op("Shape", [x], g.computed((x.rank,), max(map(most, x.shape)), 0, INT))
    size = g.computed((), most(x.shape[axis]), 0, INT)
    return g.op("Gather", [shape, axis], size) if g.chance(0.7) else shape


def nonzero(g):
    x = g.pick(where=lambda x: is_exact(x) and x.rank)
    shape = (x.rank, Size(0, math.prod(map(most, x.shape))))
    return g.op("NonZero", [x], g.computed(shape, max(map(most, x.shape)), 0, INT))


def compress(g):
    mask = g.pick(BOOL, lambda x: x.rank == 1)
    x, axis = g.pick_axis(dim=lambda size: size == mask.shape[0])
    return g.moved("Compress", [x, mask], x.resized(axis, Size(0, most(x.shape[axis]))), axis=axis)


# Each with how likely it is drawn.
STEPS = {
    transpose: 3,
    unsqueeze: 2,
    squeeze: 2,
    flatten: 1,
    reshape: 2,
    expand: 1,
    filled: 1,
    tile: 1,
    concatenate: 3,
    split: 2,
    fixed_slice: 3,
    computed_slice: 2,
    pad: 1,
    triangle: 1,
    resize: 1,
    gather: 2,
    gather_elements: 1,
    scatter: 3,
    one_hot: 0.5,
    size_of: 1,
    nonzero: 0.5,
    compress: 3,
}
