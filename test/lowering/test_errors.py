"""What cannot be compiled or run is an error that names its node."""

import re

import numpy as np
import pytest
from onnx_text import inputs_for, parse

import kpad


def test_every_unsupported_node_is_listed_at_once():
    model = parse("""float[4,4] x, int64[1] axes, bool c, float[1,1,4,4] image {
        a = MaxRoiPool <pooled_shape = [2, 2]> (image, x) r = Reshape(a, [-1])
        s = Cast <to = 2> (r) b = ImageDecoder(s)
        d = MaxRoiPool <pooled_shape = [2, 2]> (a, x) e = ReduceSum(x, axes)
        f = com.microsoft.Gelu <unheard_of = 1> (x)
        g = If(c) <then_branch = first () => (p) { p = Levitate(x) },
                   else_branch = second () => (q) { q = Abs(x) }> }""")
    with pytest.raises(kpad.Error) as failure:
        kpad.compile(model)
    for part in (
        "MaxRoiPool at nodes 'MaxRoiPool:a', 'MaxRoiPool:d'",
        "ImageDecoder at node 'ImageDecoder:b'",
        "ReduceSum at node 'ReduceSum:e': its input 1 must be a constant",
        "com.microsoft.Gelu at node 'Gelu:f': its attribute 'unheard_of' is not supported",
        "this is not a standard ONNX op",
    ):
        assert part in str(failure.value)


def test_a_node_after_an_unsupported_one_is_judged_too():
    model = parse("""float[1,1,4,4] x, float[1,5] rois, int64[1] axes {
        a = MaxRoiPool <pooled_shape = [8192, 1]> (x, rois) b = DFT(a, "", 2) c = ReduceSum(b, axes)
        d = Levitate(x) e = com.microsoft.Gelu <unheard_of = 1> (d) f = Squeeze(d, [0]) }""")
    with pytest.raises(kpad.Error) as failure:
        kpad.compile(model)
    assert sorted(re.findall(r"at node '\w+:(\w)'", str(failure.value))) == list("abcde")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("float[2,8] a, float[4,3] b { y = MatMul(a, b) }", "MatMul:y"),
        ("float[2,8] a, float[3] b { y = Add(a, b) }", "Add:y"),
        ("float[2] a, int64[2] b { y = Add(a, b) }", "Add:y"),
        ("float[2,8] a { y = Reshape(a, [5, -1]) }", "Reshape:y"),
        ("float[2,8] a { y = Gather(a, 2) }", "index 2 is out of range"),
        ("float[1,3,8,8] x, float[4,2,3,3] W { y = Conv(x, W) }", "Conv:y"),
        ("string[2] a { y = Identity(a) }", "input 'a' has the type STRING"),
        ("string[2] a { y = StringConcat(a, a) }", "(?s)STRING.*StringConcat:y"),
        (
            """float[1,1,8] x { y = AveragePool <kernel_shape = [2], dilations = [2], strides = [2],
                ceil_mode = 1, count_include_pad = 1> (x) }""",
            "AveragePool:y.*disagree",
        ),
    ],
)
def test_an_inconsistent_model(text, message):
    with pytest.raises(kpad.Error, match=message):
        kpad.compile(parse(text))


def test_dynamic_sizes_that_disagree():
    model = parse("""float[2,N] a, float[S,3] b, float[K] c, float[L] d {
        y = MatMul(a, b) z = Add(c, d) }""")
    compiled = kpad.compile(model)
    with pytest.raises(kpad.Error, match=r"MatMul:y.*inner sizes differ"):
        compiled.run(None, inputs_for(model, N=8, S=4000, K=2, L=2))
    with pytest.raises(kpad.Error, match=r"Add:z.*neither is 1"):
        compiled.run(None, inputs_for(model, N=4, S=4, K=2, L=3))


def test_indices_out_of_range():
    model = parse("""float[4,2] T, int64[2] given, int64[2] a, int64[1,1] b, float[1,2] u,
        float[S] x { y1 = Gather(T, given) i = Neg(a) y2 = Gather(T, i) y3 = ScatterND(T, b, u)
        s = Shape(x) n = Gather(s, 0) r = Range(0, n, 1) y4 = Gather(T, r) }""")
    compiled, feeds = kpad.compile(model), inputs_for(model, S=4)
    for change, message in [
        ({"given": [0, 4]}, "'given' holds 4"),
        ({"a": [0, 5]}, "Gather:y2.*out of range"),
        ({"a": [-(2**40), 0]}, "Gather:y2.*out of range"),
        ({"b": [[4]]}, "ScatterND:y3.*out of range"),
        ({"x": np.zeros(5, "f")}, "Gather:y4.*out of range"),
    ]:
        with pytest.raises(kpad.Error, match=message):
            compiled.run(None, feeds | change)
        assert len(compiled.run(None, feeds)) == 4


def test_any_characters_in_names():
    model = parse("float[N,4] x, float[S,2] w { y = MatMul(x, w) }")
    odd = 'a "b" \\ %0 @main\n{} é 模型'
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = odd
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = odd
    compiled, x = kpad.compile(model), np.ones((3, 4), "f")
    assert (compiled.run(None, {odd: x, "w": np.ones((4, 2), "f")})[0] == 4).all()
    with pytest.raises(kpad.Error, match="模型"):
        compiled.run(None, {odd: x, "w": np.ones((5, 2), "f")})
