"""A whole model from a seed, and the inputs that it is run on."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from .control_flow import MOST_TURNS, fill
from .scopes import BOOL, FLOAT, INT, Scope, Size, Value, names_read, random_data

LEAST_OPS, MOST_OPS = 5, 25
# N and M may be empty. P and Q never are, so that ops such as ArgMax and Scan can take them.
SIZES = [Size(0, 61, "N"), Size(0, 67, "M"), Size(1, 59, "P"), Size(1, 13, "Q")]
# The sizes, then a count of turns and two conditions. The last run is large enough for threads.
RUNS = [
    ((3, 5, 7, 2), 3, True, False),
    ((1, 1, 1, 1), 1, False, True),
    ((0, 7, 2, 3), 2, True, True),
    ((2, 0, 1, 5), 0, False, False),
    ((0, 0, 3, 1), 1, True, False),
    ((13, 1, 11, 7), 0, True, True),
    ((61, 67, 59, 13), MOST_TURNS, False, True),
]


@dataclass
class Case:
    model: onnx.ModelProto
    runs: list[dict[str, np.ndarray]]
    exact_outputs: set[str]


def generate(seed):
    g = Scope(seed)
    dims = [*g.random.sample(SIZES, 3), *g.random.choices([1, 2, 3, 4, 6, 8, 17], k=3)]
    shapes = [tuple(g.random.choices(dims, k=g.one_of(1, 2, 2, 3, 3, 4))) for _ in range(3)]
    shapes = [shape if sum(d in SIZES for d in shape) < 3 else shape[:2] for shape in shapes]
    scalars = [Value("n", INT, (), MOST_TURNS), Value("c", BOOL, ()), Value("d", BOOL, ())]
    tensors = [
        Value(f"x{number}", dtype, g.one_of(*shapes), {FLOAT: 2, INT: 4, BOOL: 1}[dtype])
        for number, dtype in enumerate([g.one_of(INT, INT, BOOL), *[FLOAT] * g.one_of(2, 3)])
    ]
    g.values += (inputs := [*scalars, *tensors])
    fill(g, g.random.randint(LEAST_OPS, MOST_OPS))

    read, results = names_read(g.nodes), g.values[len(inputs) :]
    outputs = [x for x in results if x.name not in read or g.chance(0.15)]
    graph = helper.make_graph(
        g.nodes,
        f"seed{seed}",
        [x.declared(with_names=True) for x in inputs],
        [x.declared() for x in outputs],
        [tensor for tensor in g.constants if tensor.name in read],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])
    runs = []
    for sizes, *settings in RUNS:
        known = dict(zip(SIZES, sizes, strict=True))
        feeds = {x.name: np.array(value) for x, value in zip(scalars, settings, strict=True)}
        for x in tensors:
            shape = [known.get(dim, dim) for dim in x.shape]
            feeds[x.name] = random_data(g.numbers, shape, x.dtype, x.magnitude)
        runs.append(feeds)
    return Case(model, runs, {x.name for x in outputs if x.error == 0})
