"""One LLaMA-style decoder block in ONNX, with seeded weights and a dynamic length."""

import numpy as np
import onnx

from kpad.bench.graph import Graph


def llama_block(
    hidden: int = 1024, heads: int = 16, kv_heads: int = 4, intermediate: int = 2730
) -> onnx.ModelProto:
    g = Graph()
    attended = _attention(g, _rms_norm(g, "x", hidden, "attention_norm"), hidden, heads, kv_heads)
    x = g.op("Add", "x", g.linear(attended, hidden, hidden, "o_proj"))
    normed = _rms_norm(g, x, hidden, "mlp_norm")
    gate = g.linear(normed, hidden, intermediate, "gate_proj")
    up = g.linear(normed, hidden, intermediate, "up_proj")
    gated = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up, name="swiglu")
    g.op("Add", x, g.linear(gated, intermediate, hidden, "down_proj"), name="y")
    return g.model({"x": [1, "length", hidden]}, {"y": [1, "length", hidden]})


def _rms_norm(g: Graph, x: str, hidden: int, name: str) -> str:
    mean_square = g.op("ReduceMean", g.op("Pow", x, g.number(2)), g.ints(-1))
    rms = g.op("Sqrt", g.op("Add", mean_square, g.number(1e-5)))
    scale = g.random(hidden, mean=1, deviation=0.1)
    return g.op("Mul", g.op("Div", x, rms), scale, name=name)


def _attention(g: Graph, x: str, hidden: int, heads: int, kv_heads: int) -> str:
    size = hidden // heads
    length = g.op("Squeeze", g.op("Shape", x, start=1, end=2))
    zero, one = (g.constant(np.array(value, np.int64)) for value in (0, 1))
    positions = g.op("Range", zero, length, one)
    rows = g.op("Unsqueeze", positions, g.ints(1))
    frequencies = np.tile(10000 ** -(np.arange(0, size, 2) / size), 2).astype(np.float32)
    angles = g.op("Mul", g.op("Cast", rows, to=onnx.TensorProto.FLOAT), g.constant(frequencies))
    cos, sin = g.op("Cos", angles), g.op("Sin", angles)

    def project(count: int, name: str) -> str:
        split = g.op("Reshape", g.linear(x, hidden, count * size, name), g.ints(0, 0, count, size))
        return g.op("Transpose", split, perm=[0, 2, 1, 3])

    def rope(value: str) -> str:
        low = g.op("Slice", value, g.ints(0), g.ints(size // 2), g.ints(3))
        high = g.op("Slice", value, g.ints(size // 2), g.ints(size), g.ints(3))
        turned = g.op("Concat", g.op("Neg", high), low, axis=3)
        return g.op("Add", g.op("Mul", value, cos), g.op("Mul", turned, sin))

    def share(value: str) -> str:
        group = g.ints(1, 1, heads // kv_heads, 1, 1)
        repeated = g.op("Expand", g.op("Unsqueeze", value, g.ints(2)), group)
        return g.op("Reshape", repeated, g.ints(1, heads, -1, size))

    queries = rope(project(heads, "q_proj"))
    keys = g.op("Transpose", share(rope(project(kv_heads, "k_proj"))), perm=[0, 1, 3, 2])
    values = share(project(kv_heads, "v_proj"))
    scores = g.op("Mul", g.op("MatMul", queries, keys, name="scores"), g.number(size**-0.5))
    causal = g.op("Where", g.op("LessOrEqual", positions, rows), g.number(0), g.number(-np.inf))
    weights = g.op("Softmax", g.op("Add", scores, causal), axis=-1)
    mixed = g.op("Transpose", g.op("MatMul", weights, values, name="attention"), perm=[0, 2, 1, 3])
    return g.op("Reshape", mixed, g.ints(0, 0, hidden))
