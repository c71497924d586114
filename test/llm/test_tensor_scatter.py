"""TensorScatter as any ONNX model may use it, against ONNX's reference."""

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_close, seeded_feeds

import kpad

MODEL = onnx.parser.parse_model("""
<ir_version: 11, opset_import: ["" : 24]>
scatter (float[2, 3, size, 20] cache, float[2, 3, new, 20] update, int64[2] starts, float[past] p)
    => (float[] first, float[] linear, float[] circular, float[] from_shape, float[] in_itself) {
    doubled = Add(update, update)
    first = TensorScatter(cache, update)
    linear = TensorScatter(cache, update, starts)
    late = Add(starts, starts)
    circular = TensorScatter <mode = "circular"> (cache, update, late)
    length = Shape(p)
    lengths = Concat <axis = 0> (length, length)
    from_shape = TensorScatter(cache, doubled, lengths)
    zero = Constant <value_ints = [0]> ()
    two = Constant <value_ints = [2]> ()
    rows = Slice(cache, zero, two, two)
    negated = Neg(rows)
    ones = Constant <value_ints = [1, 1]> ()
    in_itself = TensorScatter(cache, negated, ones)
}""")


def test_every_mode_leaves_the_callers_cache_alone_and_checks_its_bounds():
    model = kpad.compile(MODEL)
    feeds = seeded_feeds(MODEL, {"size": 7, "new": 3, "past": 4}) | {"starts": np.array([1, 3])}
    expected, cache = ReferenceEvaluator(MODEL).run(None, feeds), feeds["cache"].copy()
    assert_close(model.run(None, feeds), expected, 0)
    np.testing.assert_array_equal(feeds["cache"], cache)
    with pytest.raises(kpad.Error, match="does not fit in the cache"):
        model.run(None, feeds | {"p": np.zeros(5, np.float32)})
