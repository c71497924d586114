"""Sizes that are negative, too large or stale give an error, and never a crash or a result."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_text import check, inputs_for, parse

import kpad

TOO_LARGE = "too large; the limit is"


def refuses(model, good, *cases):
    compiled = check(model, good)
    for change, message in cases:
        feeds = inputs_for(model) | good | change
        with pytest.raises(kpad.Error, match=message):
            compiled.run(None, feeds)


def test_sizes_that_are_inputs():
    model = parse("""float[1,1] x, float[N,4] v, int64[2] a, int64[2] b, int64[2] c, int64[2] d,
        int64[3] e, int64 step {
        filled = ConstantOfShape(a) expanded = Expand(x, b) tiled = Tile(v, c)
        first, second = Split <axis = 1> (v, d) shaped = Reshape(v, e) r = Range(0, 5, step) }""")
    good = {"a": [2, 0], "b": [2, 3], "c": [0, 2], "d": [4, 0], "e": [-1, 2, 2], "step": 2}
    refuses(
        model,
        good,
        ({"a": [-1, 4]}, "ConstantOfShape:filled.*negative"),
        ({"b": [2, -1]}, "Expand:expanded.*negative"),
        ({"c": [-3, 1]}, "Tile:tiled.*negative"),
        ({"d": [4, -1]}, "Split:first.*negative"),
        ({"e": [-2, 2, 2]}, "Reshape:shaped.*negative"),
        ({"e": [-1, -1, 12]}, "Reshape:shaped.*negative"),
        ({"step": 0}, "Range:r.*step is 0"),
        ({"a": [2**31, 2**31]}, f"ConstantOfShape:filled.*{TOO_LARGE}"),
        ({"a": [2**63 - 1, 0]}, f"ConstantOfShape:filled.*{TOO_LARGE}"),
        ({"b": [2**32, 2**32]}, f"Expand:expanded.*{TOO_LARGE}"),
        ({"c": [2**47, 2**17]}, f"Tile:tiled.*{TOO_LARGE}"),
        ({"e": [2**32, 2**32, 0]}, "Reshape:shaped"),
        ({"e": [12, 274177, 67280421310721]}, "Reshape:shaped"),  # 12 * (2**64 + 1)
        ({"a": [2**23, 2**23]}, "memory|allocator"),
    )


def test_sizes_that_wrap_inside_a_formula():
    model = parse("""float[N] x { n = Shape(x) a = Mul(n, n) b = Mul(a, a)
        y = ConstantOfShape(b) }""")
    refuses(model, {"x": [1, 2]}, ({"x": np.zeros(2**16, "f")}, TOO_LARGE))


def test_a_product_of_the_inputs_own_sizes():
    model = parse("""float[N] x { a = Reshape(x, [-1, 1]) b = Reshape(x, [-1, 1, 1])
        c = Reshape(x, [-1, 1, 1, 1]) y = Sum(x, a, b, c) }""")
    refuses(model, {"x": [1, 2]}, ({"x": np.zeros(2**16, "f")}, TOO_LARGE))


def test_pads_and_scan_outputs_past_the_limit():
    model = parse("""float[2,2] x, int64[4] pads, int64 n { padded = Pad(x, pads)
        rows = Loop(n, "") <body = step (int64 i, bool going) => (bool on, float[2,2] row) {
            on = Identity(going) row = Neg(x) }> }""")
    refuses(
        model,
        {"pads": [1, 0, 0, 1], "n": 2},
        ({"pads": [0, 0, 2**32 - 2, 2**32 - 2]}, f"Pad:padded.*{TOO_LARGE}"),
        ({"n": 2**60}, f"Loop:rows.*{TOO_LARGE}"),
    )


def test_a_declared_shape_is_not_believed():
    model = parse("""float[2,3] x, int64[1] axis => float[1,1,2,3] y {
        batched = Unsqueeze(x, [0]) y = Unsqueeze(batched, axis) }""")
    with pytest.raises(kpad.Error, match=r"Unsqueeze:y.*must be a constant"):
        kpad.compile(model)


def test_maps_and_sparse_tensors_are_unsupported_and_not_invalid():
    number = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(
        helper.make_map_type_proto(onnx.TensorProto.INT64, number)
    )
    model = parse("float[N,2] x { y = Neg(x) }")
    zipped = helper.make_node(
        "ZipMap", ["y"], ["p"], domain="ai.onnx.ml", classlabels_int64s=[0, 1]
    )
    model.graph.node.append(zipped)
    model.graph.output.append(helper.make_value_info("p", maps))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.checker.check_model(model)
    with pytest.raises(
        kpad.Error, match=r"^output 'p' holds maps, which are not supported.*ZipMap"
    ):
        kpad.compile(model)

    values, indices = (onnx.numpy_helper.from_array(a) for a in (np.ones(1, "f"), np.array([0])))
    model = parse("float[2] x { y = Add(x, c) }")
    sparse = helper.make_sparse_tensor(values, indices, [2])
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    with pytest.raises(kpad.Error, match=r"^it holds.*sparse tensors, which are not supported"):
        kpad.compile(model)
