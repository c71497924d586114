"""int8 and int4 products whose operands are rotated, and summed a whole record at a time."""

import numpy as np
import pytest
from onnx_text import inputs_for, parse
from support import assert_close, run_onnxruntime

import kpad
from kpad import pipelines
from kpad.artifacts import compile_artifact
from kpad.encodings.formats import INT4, INT8, find_format
from kpad.encodings.formats.rotated import rotated_for
from kpad.encodings.formats.rotation import LENGTHS, gain, rotate, rotate_back

ROWS = 'k_dims = [1], storage = "int8-r256"}'
TARGETS = [
    *("x86_64+avx512vnni", "x86_64+avxvnni", "x86_64+avx2"),
    *("aarch64+i8mm", "aarch64+dotprod", "aarch64+neon", "aarch64+sve", "riscv64+v"),
]


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def storages(compiled):
    return [[each.storage for each in d.operands] for d in compiled._artifact.dispatches]


def hadamard(steps):
    """Stored weights depend on this very matrix."""
    matrix = np.ones((1, 1))
    while steps % (2 * len(matrix)) == 0:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    matrix = np.kron(np.eye(3) - 2 / 3, matrix) if len(matrix) < steps else matrix
    return matrix * [1 if pow(n + 1, 128, 257) == 1 else -1 for n in range(steps)]


@pytest.mark.parametrize("steps", LENGTHS)
def test_the_rotation_is_orthogonal_and_spreads_a_spike_and_a_mean(steps):
    matrix = rotate(np.eye(steps, dtype="f"))
    np.testing.assert_allclose(matrix, hadamard(steps), atol=1e-6)
    np.testing.assert_allclose(matrix @ matrix.T / gain(steps), np.eye(steps), atol=4e-6)
    np.testing.assert_allclose(rotate_back(matrix), np.eye(steps), atol=4e-6)
    assert abs(matrix.sum(axis=1)).max() < 3.5 * gain(steps) ** 0.5


@pytest.mark.parametrize(
    ("depth", "steps"),
    [(32, 0), (64, 64), (100, 128), (160, 0), (576, 192), (896, 128), (1001, 256), (2048, 256)],
)
def test_a_record_is_chosen_by_its_bytes(depth, steps):
    for plain in (INT8, INT4):
        assert getattr(rotated_for(plain, depth), "k_unit", 0) == steps


@pytest.mark.parametrize(("name", "most"), [("int8-r256", 0.008), ("int4-r192", 0.092)])
def test_weights_of_any_size_are_rounded_closely(name, most):
    stored, sizes = find_format(name), np.logspace(-25, 25, 40, dtype="f")[:, None]
    values = normal(0, 40, 768)
    values[0] = 0
    rounded = stored.decode(stored.encode(values * sizes)) / sizes
    assert not rounded[0].any() and error(rounded, values) < most


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("target", TARGETS)
def test_products_are_exact_on_values_that_the_records_hold(build, target, bits):
    """Both operands are made from their rotated codes, which include the extremes."""
    random, back = np.random.default_rng(0), np.linalg.inv(hadamard(192))
    codes = random.choice([-127, 0, 127], (50, 3, 192)) * 2.0 ** random.integers(-3, 3, (50, 3, 1))
    codes[0] = 127
    x = (codes @ back.T).reshape(50, -1).astype("f")
    levels = random.normal(size=(21, 3, 192))
    levels[0], levels[1] = 1, np.resize([-1] * 31 + [1], 192)
    weights, stored = (levels @ back.T).reshape(21, -1).astype("f"), find_format(f"int{bits}-r192")
    expected = [
        rows @ stored.decode(stored.encode(matrix)).T.astype(np.float64)
        for rows, matrix in [(x, weights), (x[:2], -weights)]
    ]
    # A product that is returned would be taken for the output head.
    model = parse(
        """float[50,576] x, float[2,576] few { a = MatMul(x, W) b = MatMul(few, V)
        y = Transpose(a) z = Transpose(b) p = Concat <axis = 1> (y, z) }""",
        W=weights.T,
        V=-weights.T,
    )
    [actual] = build(model, target, precision=f"int{bits}")({"x": x, "few": x[:2]})
    assert_close([actual], [np.concatenate(expected).T.astype("f")], 2e-6)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_row_gets_the_same_bits_among_any_others(precision):
    """k ends amid a record, and is more than one block."""
    model = parse("float[M,2500] x { y = MatMul(x, W) }", W=normal(0, 2500, 70))
    compiled, x = kpad.compile(model, precision=precision), normal(1, 150, 2500)
    [whole] = compiled.run(None, {"x": x})
    assert error(whole, x @ normal(0, 2500, 70)) < (0.012 if precision == "int8" else 0.095)
    for count in [*range(1, 14), 47]:
        np.testing.assert_array_equal(compiled.run(None, {"x": x[:count]})[0], whole[:count])
    x[1, 2499], x[2, 0], x[3] = np.nan, np.inf, 0
    [y] = compiled.run(None, {"x": x[:5]})
    assert np.isfinite(y).any(axis=1).tolist() == [1, 0, 0, 1, 1] and not y[3].any()


def test_an_outlier_costs_less_than_in_groups_of_32():
    x, weights = normal(0, 40, 512), normal(1, 512, 64)
    x[:, 7], weights[7] = 60, 0
    groups = x.reshape(-1, 32)
    steps = abs(groups).max(axis=1, keepdims=True) / 127
    in_groups = (np.rint(groups / steps) * steps).reshape(x.shape) @ weights
    compiled = kpad.compile(
        parse("float[40,512] x { y = MatMul(x, W) }", W=weights), precision="int8"
    )
    assert error(compiled.run(None, {"x": x})[0], x @ weights) < 0.8 * error(in_groups, x @ weights)


def test_a_norm_and_a_matmul_write_rotated_rows_but_a_head_is_not_rotated():
    model = parse(
        """float[N,384] x, float[384] G, float[384,512] U, float[512,128] D, float[128,40] H {
        n = LayerNormalization(x, G) u = MatMul(n, U) g = Gelu(u) d = MatMul(g, D)
        y = MatMul(d, H) }"""
    )
    compiled, feeds = kpad.compile(model, precision="int4"), inputs_for(model, N=9)
    assert [each[:2] for each in storages(compiled)[1:]] == [
        ["int8-r192", "int4-r192"],
        ["int8-r256", "int4-r256"],
        ["int8", "int8"],
    ]
    assert_close(compiled.run(None, feeds), run_onnxruntime(model, feeds), 0.25)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"avx512_vnni"', '"pmaddubsw"', "pmaddubsw cannot read int8"),
        (ROWS, 'k_dims = [1], storage = "int8-r128"}', 'must have storage = "int8-r256"'),
        (ROWS, 'k_dims = [1], storage = "int8"}', 'must have storage = "int8-r256"'),
        (ROWS, 'k_dims = [1], storage = "int16-r256"}', "takes bytes"),
    ],
)
def test_operands_that_do_not_match_are_refused(old, new, message):
    model = parse("float[8,256] x, float[256,64] W { y = MatMul(x, W) }")
    text = compile_artifact(model, target=TARGETS[0], precision="int8").program().resolved_ir
    with pytest.raises(kpad.Error, match=message):
        pipelines.parse(text.replace(old, new)).run("kpad-generate-kernels")
