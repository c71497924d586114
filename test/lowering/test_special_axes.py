"""Reductions, pools, sorting and indexing at special values and at extreme attributes."""

import itertools

import numpy as np
import pytest
from onnx_text import check, inputs_for, parse
from special_values import assert_all_fit, numpy_type, run_each, special

import kpad

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
LARGEST = 2**63 - 1


def rows_of(values, name):
    """Every pair of values, each repeated along a row that fills more than one vector."""
    return np.tile(np.array(list(itertools.product(values, repeat=2)), numpy_type(name)), 10)


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("name", ["float", "float16"])
def test_reductions_of_floats(name):
    x = rows_of([0, -0.0, 1, -1.5, 0.01, -95, 6000, np.inf, -np.inf, np.nan], name)
    a, last = x.astype("f8"), x.shape[1] - 1
    shifted = a - a.max(1, keepdims=True)
    exact = {
        "ArgMax <axis = 1, keepdims = 0> (x)": a.argmax(1),
        "ArgMin <axis = 1, keepdims = 0, select_last_index = 1> (x)": last - a[:, ::-1].argmin(1),
        "Hardmax(x)": np.eye(last + 1)[a.argmax(1)],
    }
    reduced = {
        "L1": abs(a).sum(1),
        "L2": np.sqrt((a * a).sum(1)),
        "LogSum": np.log(a.sum(1)),
        "LogSumExp": np.logaddexp.reduce(a, 1),
        "Max": a.max(1),
        "Mean": a.mean(1),
        "Min": a.min(1),
        "Sum": a.sum(1),
        "SumSquare": (a * a).sum(1),
    }
    close = {f"Reduce{kind} <keepdims = 0> (x, [1])": result for kind, result in reduced.items()}
    close |= {
        "CumSum(x, 1)": a.cumsum(1),
        "LogSoftmax(x)": shifted - np.log(np.exp(shifted).sum(1, keepdims=True)),
        "Softmax(x)": softmax(a),
    }
    expected = {call: (result,) for call, result in exact.items()}
    expected |= {call: (result, 2 if "16" in name else 64) for call, result in close.items()}
    assert_all_fit(run_each(expected, x=x), expected, x)


@pytest.mark.parametrize("name", ["int32", "int64", "uint64"])
def test_reductions_of_integers(name):
    x = np.tile(rows_of(special(name), name), (1, 2))[:, :-1]
    rows, limits = x.tolist(), np.iinfo(name)
    means = [abs(sum(row)) // len(row) * (1 if sum(row) > 0 else -1) for row in rows]
    expected = {
        "ArgMin <axis = 1, keepdims = 0> (x)": (x.argmin(1),),
        "ReduceMax <keepdims = 0> (x, [1])": (x.max(1),),
        "ReduceMean <keepdims = 0> (x, [1])": (np.array(means, name),),
        "ReduceMin <keepdims = 0> (x, [1])": (x.min(1),),
        "ReduceProd <keepdims = 0> (x, [1])": (x.prod(1, name),),
        "ReduceSum <keepdims = 0> (x, [1])": (x.sum(1, name),),
        "ReduceL2 <keepdims = 0> (sides, [1])": (
            np.array([5 << limits.bits - 4, limits.max], name),
        ),
    }
    sides = np.array([[3 << limits.bits - 4, 4 << limits.bits - 4], [limits.max] * 2], name)
    expected["ReduceLogSum <keepdims = 0> (sides, [1])"] = (
        np.log(sides.sum(1, "f8")).astype(name),
    )
    assert_all_fit(run_each(expected, x=x, sides=sides), expected)


def test_pools_take_the_first_nan_and_never_the_padding():
    x = rows_of([1, -np.inf, np.inf, np.nan, -3e38], "float")[:, None, :2]
    model = parse("""float[N,1,2] x {
        top, index = MaxPool <kernel_shape = [3], pads = [1, 1], strides = [2]> (x)
        none, outside = MaxPool <kernel_shape = [2], dilations = [3], pads = [1, 1]> (x)
        most = GlobalMaxPool(x)
        mean = AveragePool
            <kernel_shape = [3], pads = [0, 1], strides = [9223372036854775807]> (x) }""")
    top, index, _, outside, most, mean = kpad.compile(model).run(None, {"x": x})
    np.testing.assert_array_equal([top, most], [x.max(2, keepdims=True)] * 2)
    np.testing.assert_array_equal(index.ravel(), x.argmax(2).ravel() + 2 * np.arange(len(x)))
    np.testing.assert_array_equal(mean, x.mean(2, keepdims=True))
    assert (outside == -1).all()


@pytest.mark.parametrize("name", ["float", "uint8"])
def test_sorting(name):
    x = np.random.default_rng(0).permutation(np.tile(special(name), 2))
    model = parse(f"""{name}[{x.size}] x {{
        low, up = TopK <largest = 0> (x, [{x.size}]) high, down = TopK(x, [{x.size}])
        distinct, first, groups, counts = Unique(x) places = NonZero(x) }}""")
    _, up, _, down, *unique, places = kpad.compile(model).run(None, {"x": x})
    expected = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
    np.testing.assert_array_equal(up, x.argsort(stable=True))
    np.testing.assert_array_equal(down, (-expected[2]).argsort(stable=True))
    np.testing.assert_array_equal(places, x.nonzero())
    for ours, theirs in zip(unique, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_suppression_keeps_any_score_unless_it_has_a_threshold():
    model = parse(f"""float[1,6,4] boxes, float[1,1,6] scores, float least {{
        all = NonMaxSuppression(boxes, scores, [{LARGEST}], 0.5)
        some = NonMaxSuppression(boxes, scores, [9], 0.0, least) }}""")
    boxes = [[0, 0, 1, 1], [2, 2, 3, 3], [5, 5, 4, 4], [4, 4, 5, 5], [0, 0, 0, 0], [0, 0, 0, 0]]
    feeds = {"boxes": [boxes], "scores": [[[-np.inf, np.inf, 0, -1, -np.inf, -3e38]]]}
    check(model, feeds | {"least": -np.inf}, feeds | {"least": 0})


def test_extreme_attributes():
    steps = [LARGEST, -LARGEST - 1, 2**31, -(2**40), 2**31 - 2]
    slices = (
        f"s{n}_{axis} = Slice(x, [1], [{LARGEST if step > 0 else -LARGEST}], [{axis}], [{step}])"
        for n, step in enumerate(steps)
        for axis in (0, 1)
    )
    model = parse(f"""float[N,7] x, int64 k, float[5] hot {{ {" ".join(slices)}
        upper = Trilu(x, k) lower = Trilu <upper = 0> (x, k) eye = EyeLike <k = {LARGEST}> (x)
        one = OneHot(hot, 3, [0.0, 1.0]) far = Range(0, {LARGEST - 1}, {2**62}) }}""")

    def reference(model, feeds):
        x, k = feeds["x"], int(np.clip(feeds["k"], -99, 99))
        cuts = [cut for step in steps for cut in (x[1::step], x[:, 1::step])]
        one = np.array([[0, 0, 0]] * 3 + [[0, 0, 1]] * 2, "f")
        return [*cuts, np.triu(x, k), np.tril(x, k), 0 * x, one, np.array([0, 2**62])]

    hot = {"hot": [np.nan, np.inf, -1e30, -1, 2.9]}
    runs = ({"N": 3, "k": LARGEST}, {"N": 1, "k": -LARGEST - 1}, {"N": 0, "k": 0})
    check(model, *(run | hot for run in runs), reference=reference)


@pytest.mark.parametrize(
    "call",
    [
        f"Pad(x, [0, 0, {-LARGEST}, 0, 0, 0])",
        f"AveragePool <kernel_shape = [1], pads = [{LARGEST}, 0]> (x)",
        f"Gather <axis = 2> (x, [{LARGEST}])",
        "GlobalLpPool <p = 0> (x)",
        "LRN <size = 0> (x)",
        "ReverseSequence <batch_axis = 5> (x, [1])",
    ],
)
def test_impossible_attributes_name_the_node(call):
    with pytest.raises(kpad.Error, match=r"node '.*:y'"):
        kpad.compile(parse(f"float[1,2,N] x {{ y = {call} }}"))


def test_unusual_bounds_and_bases():
    model = parse("""float[1,4,2,2] x, float low, float high {
        a = Clip(x, low, high) b = LRN <size = 1, bias = -3.0, beta = 2.0> (x) }""")
    bounds = [(np.nan, 1), (-1, np.nan), (2, 1), (-np.inf, np.inf)]
    check(model, *({"low": low, "high": high} for low, high in bounds))


def test_lengths_and_write_indices_are_checked():
    model = parse(
        """float[2,S,3] x, float[2,2,3] new, int64[2] at, int64[2] around, int64[2] lengths {
        a = TensorScatter(x, new, at) b = TensorScatter <mode = "circular"> (x, new, around)
        c = ReverseSequence <batch_axis = 0, time_axis = 1> (x, lengths) }""",
        opset=24,
    )
    compiled = check(model, {"at": [0, 3], "around": [4, 1001], "lengths": [0, 5]})
    bad = {"at": (-1, 4, LARGEST), "around": (-1,), "lengths": (-1, 6, -LARGEST - 1)}
    for name, indices in bad.items():
        for index in indices:
            kind = "ReverseSequence" if name == "lengths" else "TensorScatter"
            with pytest.raises(kpad.Error, match=kind):
                compiled.run(None, inputs_for(model) | {name: np.array([0, index])})


def test_long_sums_of_any_type_do_not_drift():
    count = 1 << 22
    x, ones = np.full((count, 1), 0.3, numpy_type("bfloat16")), np.ones(3000, "f2")
    exact = np.full((1, 1), float(x[0, 0]) * count)
    expected = {
        "ReduceSum(x, [0])": (exact, 1),
        "Gemm <transA = 1> (wide, wide)": (exact * float(x[0, 0]) / 9, 1000),
        "Gemm <transA = 1> (x, x)": (exact * float(x[0, 0]), 1),
        'ScatterElements <reduction = "add"> (start, places, ones)': (np.array([3001.0]),),
    }
    scattered = {"start": ones[:1], "places": np.zeros(3000, "i8"), "ones": ones}
    results = run_each(expected, x=x, wide=x.astype("f8") / 3, **scattered)
    assert_all_fit(results, expected)


def test_a_signal_needs_no_last_axis():
    model = parse("float[N,S,1] x, float[20] w { y = STFT(x, 5, w, 20) }")
    del model.graph.input[0].type.tensor_type.shape.dim[2]
    check(model, {"S": 20}, {"S": 53})
