"""Decomposed attention is one kernel at each float type and head size, or a remark says why not."""

import numpy as np
import onnx
import pytest
from onnx_text import inputs_for, parse
from support import assert_close, count_dispatches, run_exact, run_onnxruntime

import kpad

TOLERANCES = {"float": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def exact(q, k, v, bias=0):
    """The attention of `masked`, in float64."""
    q, k, v, bias = (np.asarray(x, np.float64) for x in (q, k, v, bias))
    logits = q @ k.swapaxes(-1, -2) / 64 + bias
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def masked(kind, depth, features):
    scale = np.array(1 / 64, onnx.helper.tensor_dtype_to_np_dtype(_number_of(kind)))
    return parse(
        f"""{kind}[2,S,{depth}] q, {kind}[2,T,{depth}] k, {kind}[2,T,{features}] v, {kind}[S,T] m {{
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t) c = Mul(s, scale) b = Add(c, m)
        w = Softmax(b) y = MatMul(w, v) }}""",
        scale=scale,
    )


def _number_of(kind):
    return onnx.TensorProto.DataType.Value(kind.upper())


def causal_feeds(model, queries, keys, **sizes):
    feeds = inputs_for(model, S=queries, T=keys, **sizes)
    random = np.random.default_rng(1)
    feeds = {name: random.normal(size=x.shape).astype(x.dtype) for name, x in feeds.items()}
    feeds["m"][np.arange(keys) > np.arange(queries)[:, None] + keys - queries] = -np.inf
    return feeds


def check_causal(run, model, kind, **sizes):
    for queries, keys in ((1, 131), (13, 13), (140, 150)):
        feeds = causal_feeds(model, queries, keys, **sizes)
        expected = exact(*feeds.values()).astype(feeds["q"].dtype)
        assert_close(run(feeds), [expected], TOLERANCES[kind])


def kernels_of(compiled):
    return [dispatch.kernel.split("_")[0] for dispatch in compiled._artifact.dispatches]


@pytest.mark.parametrize(
    ("kind", "depth", "features"),
    [
        ("float16", 20, 33),
        ("bfloat16", 33, 20),
        ("float", 1, 1),
        ("float", 512, 7),
        ("float", 1025, 1030),
    ],
)
def test_types_and_head_sizes(kind, depth, features):
    model = masked(kind, depth, features)
    compiled = kpad.compile(model)
    widening_of_mask = [] if kind == "float" else ["rows"]
    assert kernels_of(compiled) == [*widening_of_mask, "attention"]
    assert count_dispatches(model) == 1
    check_causal(lambda feeds: compiled.run(None, feeds), model, kind)


@pytest.mark.parametrize("target", ["cpu", "aarch64+sve"])
def test_heads_of_dynamic_size(build, target):
    model = masked("float", "D", "F")
    run = build(model, target)
    for depth, features in ((1, 300), (300, 1), (0, 5)):
        check_causal(run, model, "float", D=depth, F=features)


def test_reshapes_by_dynamic_sizes_between_the_products():
    """Windows share a mask as in Swin, so its index is a remainder by their number."""
    model = parse("""float[N,W,6,8] x, float[W,6,6] m {
        q = Reshape(x, [-1,6,8]) t = Transpose<perm=[0,2,1]>(q) s = MatMul(q, t)
        n = Shape<end=2>(x) z = Concat<axis=0>(n, [6,6]) r = Reshape(s, z) b = Add(r, m)
        f = Reshape(b, [-1,6,6]) w = Softmax(f) y = MatMul(w, q) }""")
    feeds, compiled = inputs_for(model, N=3, W=4), kpad.compile(model)
    assert kernels_of(compiled) == ["attention"]
    assert_close(compiled.run(None, feeds), run_onnxruntime(model, feeds), 2e-5)


def test_a_single_key_and_a_mask_that_may_be_stretched():
    model = parse("""float[2,5,8] q, float[2,8,1] k, float[2,1,4] v, float[2,8,7] l, float[2,7,4] u,
        float[S,7] m { s = MatMul(q, k) w = Softmax(s) y = MatMul(w, v)
        r = MatMul(q, l) b = Add(r, m) p = Softmax(b) z = MatMul(p, u) }""")
    compiled = kpad.compile(model)
    assert kernels_of(compiled) == ["attention"] * 2
    for rows in (1, 5):
        feeds = inputs_for(model, S=rows)
        assert_close(compiled.run(None, feeds), run_onnxruntime(model, feeds), 2e-5)


def test_a_cache_under_a_mask_whose_length_has_its_own_name():
    model = parse("""float[N,2,S,8] q, float[N,2,P,8] past, float[N,1,1,M] m {
        k = Concat<axis=2>(past, q) t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) b = Add(s, m)
        w = Softmax(b) y = MatMul(w, k) }""")
    compiled = kpad.compile(model)
    assert [kernel for kernel in kernels_of(compiled) if kernel != "rows"] == ["attention"]
    for length in (1, 9):
        feeds = inputs_for(model, P=4, S=5, M=length)
        assert_close(compiled.run(None, feeds), run_onnxruntime(model, feeds), 2e-5)
    with pytest.raises(kpad.Error, match="neither is 1"):
        compiled.run(None, inputs_for(model, P=4, S=5, M=10))


def test_weights_that_are_an_output_leave_a_remark():
    model = parse("""float[5,8] q, float[8,7] k, float[7,4] v => float[5,7] w, float[5,4] y {
        s = MatMul(q, k) w = Softmax(s) y = MatMul(w, v) }""")
    [remark] = [r for r in kpad.compile(model).explain().remarks if r.topic == "attention"]
    assert remark.message == "attention is not one kernel: its weights are also read by other ops"


# Keys that are stored transposed, under a bool mask; and computed keys, under a bias with its
# heads last that both attentions read, and a factor for each query.
LAYOUTS = parse("""float[2,S,20] q, float[2,20,T] k, float[2,T,11] v, float[2,T,20] l, bool[S,T] m,
    float[S,T,2] bias, float[S,1] factor { b = Transpose<perm=[2,0,1]>(bias)
    s = MatMul(q, k) c = Add(s, b) h = Where(m, c, -inf) w = Softmax(h) y = MatMul(w, v)
    n = Tanh(l) t = Transpose<perm=[0,2,1]>(n) r = MatMul(q, t) f = Mul(r, factor) d = Add(f, b)
    p = Softmax(d) z = MatMul(p, l) }""")


def windowed_feeds(queries, keys):
    """A query sees the last 150 keys up to its own. Some rows see later ones too."""
    feeds = inputs_for(LAYOUTS, S=queries, T=keys)
    feeds["q"] /= 8
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    feeds["m"] = (behind >= 0) & (behind < 150)
    feeds["m"][17::50, -1] = True
    return feeds


@pytest.mark.parametrize("target", ["cpu", "x86_64+avx2", "aarch64+sve"])
def test_layouts_of_keys_masks_and_biases(build, target):
    run = build(LAYOUTS, target)
    for queries, keys in ((1, 1), (2, 9), (7, 200), (9, 9), (33, 145), (81, 81), (263, 300)):
        feeds = windowed_feeds(queries, keys)
        assert_close(run(feeds), run_exact(LAYOUTS, feeds), 2e-5)


def test_only_computed_keys_are_copied_and_a_shared_bias_is_transposed_once():
    compiled = kpad.compile(LAYOUTS)
    assert kernels_of(compiled) == ["rows", "attention", "attention"]
    [remark] = [r for r in compiled.explain().remarks if r.topic == "attention"]
    assert remark.message == "blocks of its keys are copied: the kernel computes them"


def test_a_row_depends_on_neither_the_other_queries_nor_the_threads():
    feeds = windowed_feeds(263, 300)
    whole = kpad.compile(LAYOUTS, threads=1).run(None, feeds)
    for name in ("m", "bias", "factor"):
        feeds[name] = feeds[name][75:]
    feeds["q"] = feeds["q"][:, 75:]
    for rest, expected in zip(
        kpad.compile(LAYOUTS, threads=3).run(None, feeds), whole, strict=True
    ):
        np.testing.assert_array_equal(rest, expected[:, 75:])


@pytest.mark.parametrize("target", ["cpu", "x86_64+avx2", "aarch64+sve"])
def test_a_gap_before_the_last_key_of_a_few_queries_changes_no_bit(build, target):
    model = masked("float", 20, 33)
    run, lengths = build(model, target), [1, 2, 17, 128, 129, 130, 256, 300]
    feeds = causal_feeds(model, 8, 300)
    feeds["m"][:] = np.random.default_rng(2).normal(size=(8, 300))
    feeds["m"][np.arange(300) >= np.c_[lengths]] = -np.inf
    [near] = run(feeds)
    assert_close([near], [exact(*feeds.values()).astype(np.float32)], 2e-5)
    # Each query's last key moves to a row of its own, after a hidden one and all the others.
    queries, lasts = np.arange(8), np.subtract(lengths, 1)
    moved = {name: np.hstack([feeds[name], feeds[name][:, [0, *lasts]]]) for name in "kv"}
    moved["m"] = np.hstack([feeds["m"], np.full((8, 9), -np.inf, np.float32)])
    moved["m"][queries, 301 + queries] = feeds["m"][queries, lasts]
    moved["m"][queries, lasts] = -np.inf
    np.testing.assert_array_equal(run(feeds | moved)[0], near)
