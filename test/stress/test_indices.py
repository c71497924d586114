"""An index that is out of range fails the call, wherever it comes from, and the model lives on."""

import numpy as np
import pytest
from onnx_text import inputs_for, parse
from support import assert_close, run_onnxruntime

import kpad

# Each has the indices `i#`, and an axis of 6.
# fmt: off
READERS = {
    "a token id": ("int64[4]", "y# = Gather(Table, i#)"),
    "a reshaped id": ("int64[4]", "k# = Reshape(i#, [2, 2]) y# = Gather(Table, k#)"),
    "a computed id": ("int64[4]", "k# = Add(i#, zero) y# = Gather(Table, k#)"),
    "a narrow id": ("int32[4]", "k# = Max(i#, i#) y# = Gather(x, k#)"),
    "one id": ("int64", "y# = Gather(x, i#)"),
    "before a norm and a matmul": ("int64[4]", """k# = Add(i#, zero) e# = Gather(Table, k#)
        n# = LayerNormalization(e#, Scale) y# = Gemm <transB = 1> (n#, Table)"""),
    "in a branch": ("int64[4]", """y# = If(yes) <
        then_branch = a () => (float[4,16] t#) { t# = Gather(Table, i#) },
        else_branch = b () => (float[4,16] e#) { e# = Identity(Updates) }>"""),
    "elements": ("int64[4,16]", "y# = GatherElements(x, i#)"),
    "tuples": ("int64[4,1]", "y# = GatherND(x, i#)"),
    "written elements": ("int64[4,16]",
        'y# = ScatterElements <reduction = "add"> (x, i#, Updates)'),
    "written tuples": ("int64[4,1]", 'y# = ScatterND <reduction = "add"> (x, i#, Updates)'),
    "labels": ("int64[4]", """l# = Gemm <transB = 1> (Updates, x)
        y# = SoftmaxCrossEntropyLoss(l#, i#)"""),
    "regions": ("int64[1]", """m# = Reshape(x, [-1, 1, 4, 4])
        y# = RoiAlign(m#, [[0.0, 0.0, 3.0, 3.0]], i#)"""),
}
# fmt: on


@pytest.fixture(scope="module")
def model():
    inputs, nodes = [], []
    for number, (kind, text) in enumerate(READERS.values()):
        inputs.append(f"{kind} i{number}")
        nodes.append(text.replace("#", str(number)))
    shared = "float[6,16] Table, float[4,16] Updates, float[16] Scale, float[S,16] x"
    return parse(f"{shared}, int64 zero, bool yes, {', '.join(inputs)} {{ {' '.join(nodes)} }}")


@pytest.fixture(scope="module")
def compiled(model):
    return kpad.compile(model, threads=1)


@pytest.mark.parametrize("name", READERS)
def test_an_index_out_of_range(model, compiled, name):
    good = inputs_for(model, S=6) | {"zero": np.array(0), "yes": np.array(True)}
    key = f"i{list(READERS).index(name)}"
    limits = np.iinfo(good[key].dtype)
    for index in (6, -7, min(2**32 + 1, limits.max), limits.max, limits.min):
        bad = good[key].copy()
        bad.flat[-1] = index
        with pytest.raises(kpad.Error, match=r"out of range|values must be from"):
            compiled.run(None, good | {key: bad})
    assert_close(compiled.run(None, good), run_onnxruntime(model, good))


def test_a_gradient_is_not_written_out_of_range():
    model = parse(
        "float[6,4] table, int64[N] i { k = Neg(i) g = Gather(table, k) y = ReduceSum(g) }"
    )
    compiled, table = kpad.compile(kpad.grad(model, wrt=["table"])), np.ones((6, 4), "f")
    with pytest.raises(kpad.Error, match="out of range"):
        compiled.run(None, {"table": table, "i": [0, -(2**40)]})
    _, slope = compiled.run(None, {"table": table, "i": [-2, -2, 1]})
    assert slope[:, 0].tolist() == [0, 0, 2, 0, 0, 1]
