"""Gradients against central differences of ONNX's reference evaluator, in float64."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_text import inputs_for, parse
from support import run_onnxruntime

import kpad
from kpad.pipelines.compiler import compile_program

X = "float[N,4] x"
IMAGE = "float[N,4,5,6] x"
UNARY = "Abs Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Selu Sigmoid Sin "
UNARY += "Softplus Softsign Tanh Softmax LogSoftmax Floor"
BINARY = "Add Sub Mul Div Max"
REDUCTIONS = "Sum Mean Max Min L1 L2 SumSquare LogSumExp"

# fmt: off
OPS = [
    *(f"{X} {{ y = {kind}(x) }}" for kind in UNARY.split()),
    *(f"{IMAGE} {{ y = Reduce{kind} <keepdims = 0> (x, [0, -1]) }}" for kind in REDUCTIONS.split()),
    *(f"{X}, float[2,1,4] b {{ y = {kind}(x, b) }}" for kind in BINARY.split()),
    f'{X} {{ y = Gelu <approximate = "tanh"> (x) }}',
    f"{X}, float[4] e {{ a = Exp(x) s = Sqrt(a) p = Pow(s, e) l = Log(p) y = Reciprocal(l) }}",
    f"{X}, float[4] a, bool[N,1] c {{ w = Where(c, x, a) p = PRelu(w, a) y = Clip(p, -1.0, 2.0) }}",
    "float[N,2,3,4] a, float[4,5] b { y = MatMul(a, b) }",
    "float[N,1,3,4] a, float[2,4,5] b { y = MatMul(a, b) }",
    "float[4] a, float[N,4,5] b, float[5] c { m = MatMul(a, b) y = MatMul(m, c) }",
    *(f"""float[4,4] a, float[4,4] b, float[4] c {{
        y = Gemm <transA = {a}, transB = {b}, alpha = 0.5, beta = 2.0> (a, b, c) }}"""
      for a in (0, 1) for b in (0, 1)),
    f"""{IMAGE}, float[6,2,3,2] w, float[6] b {{
        y = Conv <group = 2, strides = [2, 2], pads = [1, 0, 2, 1], dilations = [1, 2]>
            (x, w, b) }}""",
    f"""{IMAGE}, float[4,3,3,2] w, float[3] b {{
        y = ConvTranspose <strides = [2, 1], pads = [1, 0, 0, 1]> (x, w, b) }}""",
    f"{IMAGE} {{ y = MaxPool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0]> (x) }}",
    f"""{IMAGE} {{
        y = AveragePool <kernel_shape = [3, 2], strides = [2, 3], pads = [1, 0, 1, 0]> (x) }}""",
    f"{IMAGE} {{ a = GlobalAveragePool(x) m = GlobalMaxPool(x) y = Mul(a, m) }}",
    f"{IMAGE}, float[5,6] g, float[6] b {{ y = LayerNormalization <axis = 2> (x, g, b) }}",
    f"{IMAGE}, float[6] g {{ y = RMSNormalization(x, g) }}",
    f"{IMAGE}, float[4] g, float[4] b {{ y = InstanceNormalization(x, g, b) }}",
    f"{IMAGE}, float[4] g, float[4] b {{ y = GroupNormalization <num_groups = 2> (x, g, b) }}",
    f"{IMAGE}, float[4] g, float[4] m {{ v = Exp(m) y = BatchNormalization(x, g, g, m, v) }}",
    f"""{IMAGE} {{ t = Transpose <perm = [2, 0, 3, 1]> (x) f = Flatten <axis = 2> (t)
        a, b = Split <axis = 1> (f, [20, 4]) c = Concat <axis = 1> (b, f) y = Tile(c, [2, 1]) }}""",
    f"{IMAGE} {{ s = Slice(x, [-2, 1], [-99, 5], [0, 3], [-2, 1]) y = Pad(s, [1, -1], 2.0, [2]) }}",
    f"{IMAGE}, int64[2,3] i {{ g = Gather <axis = 2> (x, i) y = Gather <axis = 1> (g, -1) }}",
    f"{X} {{ e = Expand(x, [2, 1, 4]) t = Trilu(e) y = CumSum <exclusive = 1> (t, 1) }}",
    f"""{X}, int64[N] t, float[4] Var {{
        y = SoftmaxCrossEntropyLoss <ignore_index = 2> (x, t, Var) }}""",
    f'{X}, int64[N] t {{ y = NegativeLogLikelihoodLoss <reduction = "sum"> (x, t) }}',
    """float[N,4,3,8] q, float[N,2,3,8] k, float[N,2,3,8] v {
        y = Attention <is_causal = 1> (q, k, v) }""",
]

NETWORKS = {
    "MLP with dropout and a residual": """float[N,8] x, float[8,16] w, float[16] b, float[16,8] v,
        bool[N,16] keep, int64[N] t { m = MatMul(x, w) a = Add(m, b) g = Gelu(a)
        d = Where(keep, g, 0.0)
        n = MatMul(d, v) r = Add(n, x) y = SoftmaxCrossEntropyLoss(r, t) }""",
    "conv net": """float[N,2,6,6] x, float[4,2,3,3] w, float[4] b, float[4] g, float[4] Var {
        c = Conv <pads = [1, 1, 1, 1]> (x, w, b)
        n, u, v = BatchNormalization <training_mode = 1> (c, g, b, Var, Var) r = Relu(n)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (r) y = ReduceSumSquare(p) }""",
    "attention": """float[N,S,8] x, float[8,8] w, float[8] g { n = LayerNormalization(x, g)
        m = MatMul(n, w) q = Mul(m, 0.05) k = Transpose <perm = [0, 2, 1]> (n) s = MatMul(q, k)
        p = Softmax(s) o = MatMul(p, n) y = Add(o, x) }""",
}
# fmt: on


def in_float64(model):
    wide = onnx.ModelProto.FromString(model.SerializeToString())
    del wide.graph.value_info[:]
    for value in (*wide.graph.input, *wide.graph.output):
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    for tensor in wide.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            data = onnx.numpy_helper.to_array(tensor).astype(np.float64)
            tensor.CopyFrom(onnx.numpy_helper.from_array(data, tensor.name))
    return wide


def variables(model):
    return [name for name, data in inputs_for(model).items() if data.dtype.kind == "f"]


def check_slopes(model, run, step=1e-6, **sizes):
    """Along a random direction for each input."""
    feeds, random = inputs_for(model, **sizes), np.random.default_rng(2)
    forward = ReferenceEvaluator(in_float64(model))
    wide = {k: v.astype(np.float64) if v.dtype.kind == "f" else v for k, v in feeds.items()}
    [y] = forward.run(["y"], wide)
    weights = np.ones_like(y) if y.size == 1 else random.standard_normal(y.shape)
    results = run(feeds if y.size == 1 else feeds | {"y_grad": weights.astype(np.float32)})
    names = variables(model)
    for name, gradient in zip(names, results[-len(names) :], strict=True):
        assert gradient.shape == feeds[name].shape
        direction = random.standard_normal(gradient.shape)
        [up], [down] = (
            forward.run(["y"], wide | {name: wide[name] + sign * step * direction})
            for sign in (1, -1)
        )
        expected, terms = ((up - down) * weights).sum() / (2 * step), gradient * direction
        assert abs(terms.sum() - expected) <= 2e-4 * abs(terms).sum() + 1e-5, name


@pytest.mark.parametrize("text", OPS, ids=lambda text: " ".join(text.split("{")[1].split())[:50])
def test_a_rule(text):
    model = parse(text, opset=23)
    derived = kpad.grad(model, variables(model), of="y")
    # The reference computes these in float32, which needs a longer step.
    is_narrow = any(kind in text for kind in ("Erf", "Gelu", "Layer", "RMS", "GroupN", "Attention"))
    check_slopes(model, lambda feeds: run_onnxruntime(derived, feeds), 3e-3 if is_narrow else 1e-6)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_compiles_once_for_every_batch_size(name):
    model = parse(NETWORKS[name])
    compiled = kpad.compile(kpad.grad(model, variables(model), of="y"))
    for batch in (2, 7):
        step = 1e-6 if name == "conv net" else 1e-3
        check_slopes(model, lambda feeds: compiled.run(None, feeds), step, N=batch)


def test_backward_matmuls_run_on_the_matmul_kernel():
    model = parse("float[N,32] x, float[32,32] W { m = MatMul(x, W) y = Tanh(m) }")
    dispatches = compile_program(kpad.grad(model, wrt=["x", "W"])).dispatches
    assert sum(dispatch.kernel.startswith("matmul") for dispatch in dispatches) == 3


def test_the_example_trains_to_convergence():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train.py"))
    assert example["train"]() > 0.98


def test_an_unused_variable_has_a_zero_gradient():
    derived = kpad.grad(parse("float[1] x, float[2] z { y = Exp(x) }"), wrt=["z"])
    assert run_onnxruntime(derived, inputs_for(derived))[1].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": ["x"]}, r"(?s)'Det:d' \(Det\): there is no rule.*'Atan:y' \(Atan\)"),
        ({"wrt": ["i"]}, "no floating-point input or initializer 'i'"),
        ({"wrt": "x"}, "list of distinct names"),
        ({"wrt": ["x"], "of": "d"}, "no floating-point output 'd'"),
    ],
)
def test_errors(options, message):
    with pytest.raises(kpad.Error, match=message):
        kpad.grad(parse("float[2,2] x, int64 i { d = Det(x) y = Atan(d) }"), **options)
