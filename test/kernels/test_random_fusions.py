"""Seeded graphs of the ops that kernels fuse. KPAD_RANDOM_FUSIONS=FIRST:STOP runs others."""

import os
import random

import numpy as np
import pytest
from onnx_text import inputs_for, parse
from support import run_onnxruntime

import kpad

SEEDS = range(*map(int, os.environ.get("KPAD_RANDOM_FUSIONS", "0:6").split(":")))
SIZES = [1, 2, 3, 8, 16, 19, 32, 70]
LARGEST = 20_000


class RandomGraph:
    """A value is its name and its shape, in which "S" is dynamic."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.inputs, self.nodes = [], []
        shape = self.random.choices(SIZES, k=self.random.randint(2, 3))
        if seed % 2:
            shape[self.random.randrange(len(shape))] = "S"
        self.values = [self.input(shape)]

    def grow(self, count):
        kinds = [self.unary, self.binary, self.transpose, self.merge, self.split, self.slice]
        kinds += [self.concat, self.pad, self.reduce, self.normalize, self.matmul, self.gather]
        while len(self.values) <= count:
            x, shape = self.random.choice(self.values[-2:])
            inputs, nodes = len(self.inputs), len(self.nodes)
            made = self.random.choice(kinds)(x, list(shape), self.random.randrange(len(shape)))
            if made and np.prod([20 if size == "S" else size for size in made[1]]) <= LARGEST:
                self.values.append(made)
            else:
                del self.inputs[inputs:], self.nodes[nodes:]
        return parse(f"{', '.join(self.inputs)} {{ {' '.join(self.nodes)} }}")

    def input(self, shape, constant=False):
        name = f"{'W' if constant and 'S' not in shape else 'x'}{len(self.inputs)}"
        self.inputs.append(f"float[{','.join(map(str, shape))}] {name}")
        return name, shape

    def node(self, text, shape):
        self.nodes.append(f"v{len(self.nodes)} = {text}")
        return f"v{len(self.nodes) - 1}", shape

    def unary(self, x, shape, axis):
        return self.node(f"{self.random.choice(['Tanh', 'Relu', 'Sigmoid', 'Neg'])}({x})", shape)

    def binary(self, x, shape, axis):
        alike = [name for name, other in self.values if other == shape and name != x]
        smaller = [self.random.choice([1, size]) for size in shape[axis:]]
        y = self.random.choice(alike) if alike else self.input(smaller, axis % 2)[0]
        return self.node(f"{self.random.choice(['Add', 'Mul', 'Max'])}({x}, {y})", shape)

    def transpose(self, x, shape, axis):
        order = self.random.sample(range(len(shape)), len(shape))
        return self.node(f"Transpose <perm = {order}> ({x})", [shape[n] for n in order])

    def reshape(self, x, shape):
        return self.node(f"Reshape({x}, {[-1 if size == 'S' else size for size in shape]})", shape)

    def merge(self, x, shape, axis):
        if len(pair := shape[axis : axis + 2]) == 2 and "S" not in pair:
            return self.reshape(x, [*shape[:axis], pair[0] * pair[1], *shape[axis + 2 :]])

    def split(self, x, shape, axis):
        if shape[axis] != "S" and len(shape) < 5:
            part = self.random.choice([n for n in range(1, 33) if shape[axis] % n == 0])
            return self.reshape(x, [*shape[:axis], shape[axis] // part, part, *shape[axis + 1 :]])

    def slice(self, x, shape, axis):
        if (size := shape[axis]) != "S":
            start, step = self.random.randrange(size), self.random.choice([1, 1, 2, -1])
            stop = size if step > 0 else -size - 1
            shape[axis] = len(range(size)[start:stop:step])
            return self.node(f"Slice({x}, [{start}], [{stop}], [{axis}], [{step}])", shape)

    def concat(self, x, shape, axis):
        if shape[axis] != "S":
            other, _ = self.unary(x, shape, axis)
            joined = [*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]]
            return self.node(f"Concat <axis = {axis}> ({other}, {x})", joined)

    def pad(self, x, shape, axis):
        if shape[axis] != "S":
            widths = self.random.choices([0, 1, 5, 16], k=2)
            shape[axis] += sum(widths)
            return self.node(f"Pad({x}, {widths}, 0.5, [{axis}])", shape)

    def reduce(self, x, shape, axis):
        shape[axis] = 1
        kind = self.random.choice(["ReduceMean", "ReduceMax", "ReduceL1"])
        return self.node(f"{kind}({x}, [{axis}])", shape)

    def normalize(self, x, shape, axis):
        if axis % 2 and shape[-1] != "S":
            scale, _ = self.input(shape[-1:], constant=True)
            return self.node(f"LayerNormalization <epsilon = 0.1> ({x}, {scale})", shape)
        return self.node(f"Softmax <axis = {self.random.choice([axis, -1])}> ({x})", shape)

    def matmul(self, x, shape, axis):
        if len(shape) > 1:
            columns = self.random.choice(SIZES)
            batch = shape[:-2] if axis else []
            y, _ = self.input([*batch, shape[-1], columns], self.random.random() < 0.6)
            product, shape = self.node(f"MatMul({x}, {y})", [*shape[:-1], columns])
            return self.node(f"Mul({product}, 0.1)", shape)

    def gather(self, x, shape, axis):
        if shape[axis] != "S":
            rows = self.random.choices(range(shape[axis]), k=3)
            shape[axis] = len(rows)
            return self.node(f"Gather <axis = {axis}> ({x}, {rows})", shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    padding = "always" if seed % 3 == 0 else "auto"
    model = RandomGraph(seed).grow(16)
    compiled = kpad.compile(model, padding=padding)
    for feeds in (inputs_for(model, S=1), inputs_for(model, S=21)):
        pairs = zip(compiled.run(None, feeds), run_onnxruntime(model, feeds), strict=True)
        for actual, expected in pairs:  # an output may be all rounding noise, so at least 1
            tolerance = 1e-4 * abs(expected).max(initial=1)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)
