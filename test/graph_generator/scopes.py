"""The values that a graph or a body can read, and what is known of each.

Every value has a bound on its magnitude, and one on how far two right results may differ. A value
whose bounds grow is scaled down before any op reads it, and only a value with no error reaches
an op with a jump, such as Floor. So no graph is ill-conditioned.
"""

import itertools
import math
import random
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
ROUNDING = 1.2e-7
MOST_ERROR = 2e-5
MOST_MAGNITUDE = {FLOAT: 16, INT: 1 << 20, BOOL: 1}
MOST_ELEMENTS = 1 << 19
MOST_RANK = 5


class Unfit(Exception):
    """The values at hand do not suit the op that was drawn."""


def require(condition):
    if not condition:
        raise Unfit


@dataclass(frozen=True, eq=False)
class Size:
    """A dynamic dim, which equals only itself. Those of inputs have names."""

    least: int
    most: int
    name: str | None = None


def least(dim):
    return dim if isinstance(dim, int) else dim.least


def most(dim):
    return dim if isinstance(dim, int) else dim.most


def derived(function, *dims):
    """The dim that a rising function of other dims gives."""
    low, high = function(*map(least, dims)), function(*map(most, dims))
    return low if all(isinstance(dim, int) for dim in dims) else Size(low, high)


@dataclass(frozen=True)
class Value:
    name: str
    dtype: int
    shape: tuple
    magnitude: float = 1
    error: float = 0

    @property
    def rank(self):
        return len(self.shape)

    def resized(self, axis, *dims):
        """Its shape, with `dims` in place of one axis."""
        return (*self.shape[:axis], *dims, *self.shape[axis + 1 :])

    def declared(self, with_names=False):
        dims = [d if isinstance(d, int) else d.name if with_names else None for d in self.shape]
        return helper.make_tensor_value_info(self.name, self.dtype, dims)


class Scope:
    """A graph or a body, while it is written."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.values, self.depth = [], [], 0
        self.constants, self._counter = [], itertools.count()

    def body(self, *arguments):
        inner = object.__new__(Scope)
        vars(inner).update(vars(self))
        inner.nodes, inner.values, inner.depth = [], [*self.values, *arguments], self.depth + 1
        return inner

    def new_name(self):
        return f"v{next(self._counter)}"

    def like(self, x, **changes):
        return replace(x, name=self.new_name(), **changes)

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *choices):
        require(choices)
        return self.random.choice(choices)

    def pick(self, dtype=None, where=lambda x: True):
        """Late values are likelier, and so are those that nothing reads yet."""
        fitting = [x for x in self.values if dtype in (None, x.dtype) and where(x)]
        require(fitting)
        read = names_read(self.nodes)
        weights = [
            (n + 1) ** 2 * (1 if x.name in read else 4) * (1 if x.rank else 0.3)
            for n, x in enumerate(fitting)
        ]
        return self.random.choices(fitting, weights)[0]

    def loose_ends(self):
        """What this scope's own nodes give and none of them reads, latest first."""
        unread = {name for node in self.nodes for name in node.output} - names_read(self.nodes)
        return [x for x in reversed(self.values) if x.name in unread]

    def pick_axis(self, dtype=None, where=lambda x: True, dim=lambda size: True):
        x = self.pick(dtype, lambda x: where(x) and any(map(dim, x.shape)))
        return x, self.one_of(*(axis for axis, size in enumerate(x.shape) if dim(size)))

    def constant(self, data, dtype=None):
        array = np.asarray(data)
        dtype = dtype or {"f": FLOAT, "i": INT, "b": BOOL}[array.dtype.kind]
        array = array.astype(helper.tensor_dtype_to_np_dtype(dtype))
        self.constants.append(numpy_helper.from_array(array, name := self.new_name()))
        return Value(name, dtype, array.shape, float(np.abs(array * 1.0).max(initial=0)))

    def noise(self, shape, dtype=FLOAT):
        """A constant that broadcasts to `shape`."""
        shape = [dim if isinstance(dim, int) else 1 for dim in shape]
        return self.constant(random_data(self.numbers, shape, dtype, 1), dtype)

    def weights(self, shape, summed):
        """A constant whose magnitudes add up to 1 over the axes `summed`."""
        data = self.numbers.standard_normal(shape)
        return self.constant(data / np.abs(data).sum(summed, keepdims=True).clip(1e-3))

    def op(self, kind, inputs, results, **attributes):
        """Adds a node. An input may be a value, data for a constant, or None."""
        inputs = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        many = [results] if isinstance(results, Value) else results
        for x in many:
            require(x.rank <= MOST_RANK and math.prod(map(most, x.shape)) <= MOST_ELEMENTS)
        names = [x.name if x else "" for x in inputs], [x.name for x in many]
        self.nodes.append(helper.make_node(kind, *names, **attributes))
        return results

    def moved(self, kind, inputs, shape, /, **attributes):
        """An op that only moves the elements of its first input."""
        return self.op(kind, inputs, self.like(inputs[0], shape=tuple(shape)), **attributes)

    def computed(self, shape, magnitude, error, dtype=FLOAT):
        """A result that is rounded, on top of the `error` that its operands bring."""
        error = error + ROUNDING * magnitude if dtype == FLOAT else 0
        return Value(self.new_name(), dtype, tuple(shape), magnitude, error)

    def within(self, x, magnitude, error):
        """`x`, made smaller if it is past these bounds."""
        if x.magnitude <= magnitude and x.error <= error:
            return x
        if x.dtype == INT:
            return self.op("Mod", [x, int(magnitude)], self.like(x, magnitude=magnitude))
        require(error > 0)
        factor = 2.0 ** -math.ceil(math.log2(max(x.magnitude / magnitude, x.error / error)))
        smaller = self.like(x, magnitude=x.magnitude * factor, error=x.error * factor)
        return self.op("Mul", [x, factor], smaller)

    def offer(self, x):
        self.values.append(self.within(x, MOST_MAGNITUDE[x.dtype], MOST_ERROR))

    def shape_tensor(self, dims):
        """The sizes `dims`, read from the shapes of values in scope."""
        vector = Value("", INT, (len(dims),), max(map(most, dims), default=0))
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims, INT)
        if whole := [x for x in self.values if x.shape == tuple(dims)]:
            return self.op("Shape", [whole[0]], self.like(vector))
        parts = []
        for dim in dims:
            if isinstance(dim, int):
                parts.append(self.constant([dim]))
                continue
            x, axis = self.pick_axis(dim=lambda size, dim=dim: size is dim)
            size = self.like(vector, shape=(1,))
            parts.append(self.op("Shape", [x], size, start=axis, end=axis + 1))
        return parts[0] if len(parts) == 1 else self.op("Concat", parts, self.like(vector), axis=0)


def random_data(numbers, shape, dtype, magnitude):
    if dtype == FLOAT:
        return np.asarray(numbers.uniform(-magnitude, magnitude, shape), np.float32)
    if dtype == INT:
        return np.asarray(numbers.integers(-magnitude, magnitude + 1, shape))
    return np.asarray(numbers.random(shape) < 0.5)


def all_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def names_read(nodes):
    return {name for node in all_nodes(nodes) for name in node.input}


def count_ops(nodes):
    """Those in bodies too. Identity does not count, as bodies need it to hand values back."""
    return sum(node.op_type != "Identity" for node in all_nodes(nodes))
