"""Seeded nests of If, Loop and Scan, whose bodies hand back and update values from outside."""

import itertools
import random

import pytest
from onnx_text import check, parse

RUNS = [
    {"n": 3, "c": True, "d": False},
    {"n": 0, "c": False, "d": True},
    {"n": 1, "c": True, "d": True, "N": 1},
    {"n": 2, "c": False, "d": False},
]


class Writer:
    """Every value in a scope is a matrix of one shape."""

    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), itertools.count()
        self.kind = f"float[{self.random.choice(['N', '3'])},4]"

    def names(self, count):
        return [f"v{next(self._numbers)}" for _ in range(count)]

    def model(self):
        scope = ["x", "y"]
        nodes = self.nodes(scope, 6, depth=2)
        outputs, returned = self.returning([scope[-1], *self.random.sample(scope, 2)])
        return parse(f"""{self.kind} x, {self.kind} y, int64 n, bool c, bool d, float[4,4] W
            => {outputs} {{ {nodes} {returned} }}""")

    def nodes(self, scope, count, depth):
        lines = []
        for _ in range(count):
            is_nested = depth and self.random.random() < 0.2 * depth
            write = self.random.choice([self.branch, self.loop, self.loop, self.scan])
            results, line = write(scope, depth - 1) if is_nested else self.plain(scope)
            scope += results
            lines.append(line)
        return "\n".join(lines)

    def plain(self, scope):
        (a, b), (out, t) = self.random.choices(scope, k=2), self.names(2)
        return [out], self.random.choice(
            [
                f"{out} = Sub({a}, {b})",
                f"{t} = MatMul({a}, W) {out} = Tanh({t})",
                f"{t} = Slice({a}, [0], [1], [1]) {out}_ = Slice({b}, [1], [4], [1]) "
                f"{out} = Concat <axis = 1> ({out}_, {t})",
                f"{t} = Slice({a}, [0], [1]) "
                f'{out} = ScatterND <reduction = "add"> ({b}, [[0]], {t})',
                f"{t} = Shape({a}) {out} = Expand(0.5, {t})",
            ]
        )

    def returning(self, values):
        names = self.names(len(values))
        copies = (f"{name} = Identity({value})" for name, value in zip(names, values, strict=True))
        return ", ".join(f"{self.kind} {name}" for name in names), " ".join(copies)

    def body(self, scope, depth, count):
        """Its declared results, which are likelier to be late values, and its nodes."""
        nodes = self.nodes(scope := list(scope), self.random.randrange(4), depth)
        outputs, returned = self.returning(self.random.choices(scope + 3 * scope[-3:], k=count))
        return outputs, f"{nodes} {returned}"

    def branch(self, scope, depth):
        results = self.names(2)
        first, second = (
            "arm () => ({}) {{ {} }}".format(*self.body(scope, depth, 2)) for _ in "ab"
        )
        return (
            results,
            f"""{", ".join(results)} = If({self.random.choice("cd")})
            <then_branch = {first}, else_branch = {second}>""",
        )

    def loop(self, scope, depth):
        a, b, p, q, i, going, on, stack, total = self.names(9)
        outputs, nodes = self.body([*scope, p, q], depth, 3)
        condition = self.random.choice([f"Identity({going})", f"Less({i}, 1)", "Identity(d)"])
        start = self.random.choice(['""', "c"]) if going in condition else "c"
        initial = ", ".join(self.random.choices(scope, k=2))
        line = f"""{a}, {b}, {stack} = Loop(n, {start}, {initial})
            <body = step (int64 {i}, bool {going}, {self.kind} {p}, {self.kind} {q})
                => (bool {on}, {outputs}) {{ {on} = {condition} {nodes} }}>"""
        if self.random.random() < 0.5:
            return [a, b], line
        # Summed whole, since ONNX Runtime gives an empty stack other sizes.
        return (
            [a, b, total],
            f"""{line} {stack}_ = ReduceSum <keepdims = 0> ({stack})
            {total} = Add({a}, {stack}_)""",
        )

    def scan(self, scope, depth):
        last, state, row, stack, total = self.names(5)
        outputs, nodes = self.body([*scope, state, f"{row}_"], depth, 2)
        return (
            [last, total],
            f"""{last}, {stack} = Scan({self.random.choice(scope)}, W)
            <num_scan_inputs = 1, body = step ({self.kind} {state}, float[4] {row})
                => ({outputs}) {{ {row}_ = Add({state}, {row}) {nodes} }}>
            {total} = ReduceMean <keepdims = 0> ({stack}, [0])""",
        )


@pytest.mark.parametrize("seed", range(4))
def test_a_random_nest(seed):
    check(Writer(seed).model(), *RUNS, tolerance=1e-3)
