"""Steps that compute: each adds a few nodes to a scope, and gives its results."""

import itertools
import math

from onnx import TensorProto

from .scopes import BOOL, FLOAT, INT, ROUNDING, Size, derived, least, most, require

APPROXIMATION = 4e-7  # of a function such as Tanh or Erf, whose values are near 1
# The steepest slope of each, and its bound if it has one.
SMOOTH = {
    "Atan": (1, 1.6),
    "Asinh": (1, None),
    "Celu": (1, None),
    "Cos": (1, 1),
    "Elu": (1, None),
    "Erf": (1.2, 1),
    "Gelu": (1.2, None),
    "HardSigmoid": (0.2, 1),
    "HardSwish": (1.5, None),
    "LeakyRelu": (1, None),
    "Mish": (1.1, None),
    "Selu": (1.8, None),
    "Sigmoid": (0.25, 1),
    "Sin": (1, 1),
    "Softplus": (1, None),
    "Softsign": (1, 1),
    "Tanh": (1, 1),
}


def is_exact(x):
    return x.error == 0


def is_number(x):
    return x.dtype != BOOL


def broadcast(*shapes):
    """None if they may not fit."""
    result = []
    for dims in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        if len(sizes := set(dims) - {1}) > 1:
            return None
        result.insert(0, sizes.pop() if sizes else 1)
    return tuple(result)


def partner(g, shape, dtype, where=lambda x: True):
    """A value or a constant that broadcasts with `shape`."""

    def fits(x):
        return x.dtype == dtype and where(x) and broadcast(shape, x.shape) is not None

    if g.chance(0.75) and any(map(fits, g.values)):
        return g.pick(dtype, fits)
    return g.noise(shape[g.random.randint(0, len(shape)) :], dtype)


def smooth(g):
    x, kind = g.pick(FLOAT), g.one_of(*SMOOTH)
    slope, bound = SMOOTH[kind]
    magnitude = bound or slope * x.magnitude + 1
    return g.op(kind, [x], g.computed(x.shape, magnitude, slope * x.error + APPROXIMATION))


def growing(g):
    x = g.pick(FLOAT, lambda x: x.magnitude <= 3)
    slope = math.exp(x.magnitude)
    result = g.computed(x.shape, slope, slope * (x.error + ROUNDING))
    return g.op(g.one_of("Exp", "Sinh", "Cosh"), [x], result)


def at_least_one(g, x):
    size = g.op("Abs", [x], g.like(x))
    return g.op("Add", [size, g.constant(1, x.dtype)], _sum_of(g, x.shape, x, g.constant(1)))


def singular(g):
    """These are read only from 1 up, where no slope is above 1."""
    x, kind = at_least_one(g, g.pick(FLOAT)), g.one_of("Sqrt", "Log", "Reciprocal", "Pow")
    exponent = [g.one_of(0.5, -0.5, -1.0, 0.75)] if kind == "Pow" else []
    return g.op(kind, [x, *exponent], g.computed(x.shape, x.magnitude, x.error + APPROXIMATION))


def piecewise(g):
    x = g.pick(where=is_number)
    kind = g.one_of("Abs", "Neg", "Clip", "Identity", *["Relu"] * 2 * (x.dtype == FLOAT))
    limits = [g.constant(limit, x.dtype) for limit in (-1, 1)] if kind == "Clip" else []
    return g.op(kind, [x, *limits], g.like(x))


def jumping(g):
    x = g.pick(FLOAT, is_exact)
    kind = g.one_of("Floor", "Ceil", "Round", "Sign", "ThresholdedRelu")
    return g.op(kind, [x], g.like(x, magnitude=x.magnitude + 1))


def _sum_of(g, shape, *terms):
    magnitude, error = sum(x.magnitude for x in terms), sum(x.error for x in terms)
    return g.computed(shape, magnitude, error, terms[0].dtype)


def _product_of(g, shape, a, b, terms=1):
    error = terms * (a.error * b.magnitude + b.error * a.magnitude)
    return g.computed(shape, terms * a.magnitude * b.magnitude, error, a.dtype)


def either(g, shape, *values):
    """A result whose elements come from any of `values`."""
    magnitude, error = max(x.magnitude for x in values), max(x.error for x in values)
    return g.like(values[0], shape=tuple(shape), magnitude=magnitude, error=error)


def combine(g, a, b):
    shape = broadcast(a.shape, b.shape)
    if a.dtype == BOOL:
        return g.op(g.one_of("And", "Or", "Xor"), [a, b], either(g, shape, a, b))
    others = ("Sum", "PRelu") if a.dtype == FLOAT and shape == a.shape else ()
    kind = g.one_of("Add", "Add", "Sub", "Sub", "Mul", "Mul", "Max", "Min", *others)
    if kind in ("Max", "Min"):
        return g.op(kind, [a, b], either(g, shape, a, b))
    if kind == "PRelu":
        return g.op(kind, [a, b], _product_of(g, shape, a, either(g, (), b, g.constant(1.0))))
    return g.op(kind, [a, b], (_product_of if kind == "Mul" else _sum_of)(g, shape, a, b))


def binary(g):
    a = g.pick()
    return combine(g, *g.random.sample([a, partner(g, a.shape, a.dtype)], 2))


def quotient(g):
    a = g.pick(where=is_number)
    b = at_least_one(g, partner(g, a.shape, a.dtype))
    shape, error = broadcast(a.shape, b.shape), a.error + a.magnitude * b.error
    if a.dtype == INT and g.chance(0.5):
        return g.op("Mod", [a, b], either(g, shape, a, b))
    return g.op("Div", [a, b], g.computed(shape, a.magnitude, error, a.dtype))


def comparison(g):
    a = g.pick(where=lambda x: is_number(x) and is_exact(x))
    b = partner(g, a.shape, a.dtype, is_exact)
    kind = g.one_of("Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Equal")
    return g.op(kind, [a, b], g.computed(broadcast(a.shape, b.shape), 1, 0, BOOL))


def negation(g):
    return g.op("Not", [x := g.pick(BOOL)], g.like(x))


def selection(g):
    a = g.pick(where=is_number)
    b = partner(g, a.shape, a.dtype)
    mask = partner(g, shape := broadcast(a.shape, b.shape), BOOL)
    return g.op("Where", [mask, a, b], either(g, broadcast(shape, mask.shape), a, b))


def cast(g):
    x = g.pick(where=is_exact)
    dtype = g.one_of(*(dtype for dtype in (FLOAT, FLOAT, INT, BOOL) if dtype != x.dtype))
    magnitude = 1 if dtype == BOOL else x.magnitude
    return g.op("Cast", [x], g.like(x, dtype=dtype, magnitude=magnitude), to=dtype)


def other_type(g):
    """A sum or a product in a type that no other step reads."""
    x = g.pick(where=is_number)
    dtype = TensorProto.DOUBLE if x.dtype == FLOAT else TensorProto.INT32
    if x.dtype == FLOAT and is_exact(x) and g.chance(0.5):
        narrow = g.op("Cast", [x], g.like(x), to=TensorProto.FLOAT16)
        return g.op("Cast", [narrow], g.like(x, magnitude=x.magnitude * 1.01), to=FLOAT)
    wide, result = g.op("Cast", [x], g.like(x), to=dtype), _sum_of(g, x.shape, x, x, g.constant(2))
    result = g.op(g.one_of("Add", "Sub", "Mul"), [wide, g.constant(2, dtype)], result)
    return g.op("Cast", [result], g.like(result), to=x.dtype)


def reduced(g, x, kind, axes, keeps):
    terms = math.prod(most(x.shape[axis]) for axis in axes)
    shape = [1 if n in axes else d for n, d in enumerate(x.shape) if keeps or n not in axes]
    drift = math.sqrt(terms) * ROUNDING * x.magnitude  # of each term, from the order of the sum
    magnitude, error = {
        "ReduceSum": (terms * x.magnitude, terms * (x.error + drift)),
        "ReduceL1": (terms * x.magnitude, terms * (x.error + drift)),
        "ReduceL2": (terms**0.5 * x.magnitude, terms**0.5 * (x.error + drift)),
        "ReduceMean": (x.magnitude, x.error + drift),
        "ReduceLogSumExp": (x.magnitude + math.log1p(terms), x.error + drift + APPROXIMATION),
        "ReduceMax": (x.magnitude, None),
        "ReduceMin": (x.magnitude, None),
    }[kind]
    if error is None:
        return g.moved(kind, [x, g.constant(axes, INT)], shape, keepdims=keeps)
    result = g.computed(shape, magnitude, error, x.dtype)
    return g.op(kind, [x, g.constant(axes, INT)], result, keepdims=keeps)


def reduction(g):
    """Only sums are taken over an axis that may be empty: the others have no finite value there."""
    x = g.pick(where=lambda x: is_number(x) and x.rank)
    axes = g.random.sample(range(x.rank), g.one_of(1, 1, g.random.randint(1, x.rank)))
    kinds = ["ReduceSum", "ReduceSum", "ReduceL1", *["ReduceL2"] * (x.dtype == FLOAT)]
    if all(least(x.shape[axis]) for axis in axes):
        kinds += ["ReduceMax", "ReduceMin"] * 2
        kinds += ["ReduceMean", "ReduceMean", "ReduceLogSumExp"] * (x.dtype == FLOAT)
    return reduced(g, x, g.one_of(*kinds), axes, g.one_of(0, 1))


def running_sum(g):
    x, axis = g.pick_axis(where=is_number)
    terms = most(x.shape[axis])
    error = terms * (x.error + ROUNDING * x.magnitude)
    result = g.computed(x.shape, terms * x.magnitude, error, x.dtype)
    return g.op("CumSum", [x, axis], result, exclusive=g.one_of(0, 1), reverse=g.one_of(0, 1))


def ranking(g):
    x, axis = g.pick_axis(where=lambda x: is_number(x) and is_exact(x), dim=least)
    size = x.shape[axis]
    if x.dtype == FLOAT and g.chance(0.2):
        return g.op("Hardmax", [x], g.like(x, magnitude=1), axis=axis)
    if g.chance(0.5):
        keeps = g.one_of(0, 1)
        places = g.computed(x.resized(axis, *[1] * keeps), most(size), 0, INT)
        options = {"axis": axis, "keepdims": keeps, "select_last_index": g.one_of(0, 1)}
        return g.op(g.one_of("ArgMax", "ArgMin"), [x], places, **options)
    shape = x.resized(axis, count := g.random.randint(1, least(size)))
    results = [g.like(x, shape=shape), g.computed(shape, most(size), 0, INT)]
    return g.op("TopK", [x, [count]], results, axis=axis, largest=g.one_of(0, 1))


def softmax(g):
    x, axis = g.pick_axis(FLOAT)
    error = 2 * x.error + 2 * APPROXIMATION + 2 * ROUNDING * x.magnitude
    if g.chance(0.7):
        return g.op("Softmax", [x], g.computed(x.shape, 1, error), axis=axis - x.rank)
    magnitude = 2 * x.magnitude + math.log1p(most(x.shape[axis]))
    return g.op("LogSoftmax", [x], g.computed(x.shape, magnitude, error), axis=axis)


def normalization(g):
    """An epsilon of 1 keeps the slope below 2, even where the variance is 0."""
    kind = g.one_of("Layer", "Layer", "Batch", "Instance")
    axis = -1 if kind == "Layer" else 1
    x = g.pick(FLOAT, lambda x: x.rank > abs(axis) and isinstance(x.shape[axis], int))
    require(x.shape[axis] and (kind != "Instance" or (x.rank > 2 and all(map(least, x.shape[1:])))))
    parameters = [g.noise([x.shape[axis]]) for _ in range(3 if kind == "Batch" else 2)]
    if kind == "Batch":
        parameters.append(g.numbers.random(x.shape[axis]))
    error = 2 * x.error + 4 * ROUNDING * x.magnitude**2 + APPROXIMATION
    result = g.computed(x.shape, 2 * x.magnitude + 2, error)
    return g.op(f"{kind}Normalization", [x, *parameters], result, epsilon=1.0)


def _weighted_sum(g, x, shape, has_bias=False):
    return g.computed(shape, x.magnitude + has_bias, x.error + 2 * ROUNDING * x.magnitude)


def projection(g):
    x = g.pick(FLOAT, lambda x: x.rank and isinstance(x.shape[-1], int))
    depth, width = x.shape[-1], g.one_of(x.shape[-1], x.shape[-1], 1, 3, 8, 17, 40)
    shape = (*x.shape[:-1], width)
    if x.rank != 2 or g.chance(0.6):
        return g.op("MatMul", [x, g.weights((depth, width), 0)], _weighted_sum(g, x, shape))
    flips = g.one_of(0, 1)
    weights = g.weights((width, depth) if flips else (depth, width), flips)
    options = {"transB": flips, "alpha": g.one_of(1.0, 0.5), "beta": g.one_of(1.0, -0.5)}
    return g.op("Gemm", [x, weights, g.noise([width])], _weighted_sum(g, x, shape, True), **options)


def contraction(g):
    """A product of two computed values."""
    a = g.pick(FLOAT, lambda x: x.rank)
    depth = a.shape[-1]

    def fits(x):
        return depth in x.shape[-2:] and broadcast(a.shape[:-2], x.shape[:-2]) is not None

    b = g.pick(FLOAT, fits)
    if b.rank > 1 and b.shape[-2] != depth:
        # ONNX Runtime's Einsum crashes on an empty operand.
        if a.rank == b.rank == 2 and all(map(least, a.shape + b.shape)) and g.chance(0.7):
            result = _product_of(g, (a.shape[0], b.shape[0]), a, b, most(depth))
            return g.op("Einsum", [a, b], result, equation="ik,jk->ij")
        order = [*range(b.rank - 2), b.rank - 1, b.rank - 2]
        b = g.moved("Transpose", [b], [b.shape[axis] for axis in order], perm=order)
    columns = b.shape[-1:] if b.rank > 1 else ()
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)
    return g.op("MatMul", [a, b], _product_of(g, shape, a, b, most(depth)))


def _image(g):
    def fits(x):
        return x.rank in (3, 4) and isinstance(x.shape[1], int) and all(map(least, x.shape[1:]))

    return g.pick(FLOAT, fits)


def _window(g, x):
    """The attributes of a padded window, and the sizes that it gives."""
    count, side, stride = x.rank - 2, g.one_of(1, 3, 3), g.one_of(1, 1, 2)
    sizes = [d if stride == 1 else derived(lambda n: (n + 1) // 2, d) for d in x.shape[2:]]
    pads = [side // 2] * 2 * count
    return {"kernel_shape": [side] * count, "strides": [stride] * count, "pads": pads}, sizes


def convolution(g):
    window, sizes = _window(g, x := _image(g))
    groups = g.one_of(1, 1, x.shape[1])
    channels = groups * g.one_of(1, 2, 5)
    shape = (channels, x.shape[1] // groups, *window["kernel_shape"])
    inputs = [x, g.weights(shape, tuple(range(1, x.rank))), g.noise([channels])]
    result = _weighted_sum(g, x, (x.shape[0], channels, *sizes), True)
    return g.op("Conv", inputs, result, group=groups, **window)


def pooling(g):
    window, sizes = _window(g, x := _image(g))
    if g.chance(0.5):
        return g.moved("MaxPool", [x], (*x.shape[:2], *sizes), **window)
    result = _weighted_sum(g, x, (*x.shape[:2], *sizes))
    return g.op("AveragePool", [x], result, count_include_pad=g.one_of(0, 1), **window)


def recurrence(g):
    """The recurrent weights are small enough for errors to die away."""
    x = g.pick(FLOAT, lambda x: x.rank == 3 and isinstance(x.shape[2], int))
    require(all(map(least, x.shape)))  # ONNX Runtime aborts on an empty batch
    kind, gates = g.one_of(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, size = g.one_of("forward", "reverse", "bidirectional"), g.one_of(2, 3, 8)
    ways = 2 if direction == "bidirectional" else 1
    inputs = [x, g.weights((ways, gates * size, x.shape[2]), 2)]
    inputs.append(g.numbers.uniform(-0.5, 0.5, (ways, gates * size, size)) / size)
    last, error = (ways, x.shape[1], size), 4 * (x.error + APPROXIMATION)
    results = [g.computed((x.shape[0], *last), 1, error), g.computed(last, 1, error)]
    return g.op(kind, inputs, results, hidden_size=size, direction=direction)


def counting(g):
    x = g.pick(INT, lambda x: not x.rank and x.magnitude <= 64)
    count = Size(0, int(x.magnitude))
    return g.op("Range", [0, x, 1], g.like(x, shape=(count,)))


# Each with how likely it is drawn.
STEPS = {
    smooth: 7,
    growing: 1,
    singular: 1,
    piecewise: 3,
    jumping: 1,
    binary: 10,
    quotient: 1,
    comparison: 2,
    negation: 1,
    selection: 2,
    cast: 2,
    other_type: 1,
    reduction: 4,
    running_sum: 1,
    ranking: 2,
    softmax: 2,
    normalization: 3,
    projection: 5,
    contraction: 3,
    convolution: 5,
    pooling: 3,
    recurrence: 4,
    counting: 1,
}
