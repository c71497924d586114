"""Linalg in a .mlir file."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kpad

PRODUCT = """
func.func @product(%a: tensor<?x?xf32>, %b: tensor<?x3xf32>, %c: tensor<?x3xf32>,
                   %x: tensor<4xf64>) -> (tensor<?x3xf32>, tensor<4xf64>) {
  %y = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x3xf32>)
                     outs(%c : tensor<?x3xf32>) -> tensor<?x3xf32>
  %e = math.exp %x : tensor<4xf64>
  return %y, %e : tensor<?x3xf32>, tensor<4xf64>
}
"""


def test_it_runs_and_checks_its_dynamic_sizes(tmp_path):
    (tmp_path / "product.mlir").write_text(PRODUCT)
    model, random = kpad.compile(tmp_path / "product.mlir"), np.random.default_rng(0)
    a, b, c = (random.standard_normal(shape, "f") for shape in [(5, 7), (7, 3), (5, 3)])
    feeds = {"arg0": a, "arg1": b, "arg2": c, "arg3": random.standard_normal(4)}
    y, e = model.run(None, feeds)
    assert_allclose(y, a @ b + c, atol=1e-5)
    assert_allclose(e, np.exp(feeds["arg3"]), rtol=1e-14)
    with pytest.raises(kpad.Error, match=r"product\.mlir:4:8.*must be equal"):
        model.run(None, feeds | {"arg1": b[:4]})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "the file is empty"),
        (b"\xff\xfe\x00", "not UTF-8"),
        (PRODUCT[:150].encode(), r"bad\.mlir:\d+:\d+: error"),
        (b"module {}", "expected one public function"),
        (b"func.func @f(%x: f32) -> f32 { return %x : f32 }", "expected a ranked tensor"),
    ],
)
def test_a_bad_file(tmp_path, contents, message):
    (tmp_path / "bad.mlir").write_bytes(contents)
    with pytest.raises(kpad.Error, match=message):
        kpad.compile(tmp_path / "bad.mlir")


def test_the_log_of_a_subnormal(tmp_path):
    (tmp_path / "log.mlir").write_text("""func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %y = math.log %x : tensor<4xf32>
      return %y : tensor<4xf32>
    }""")
    x = np.array([1e-45, 1e-40, 1e-30, 2], "f")
    [y] = kpad.compile(tmp_path / "log.mlir").run(None, {"arg0": x})
    assert_allclose(y, np.log(x.astype("d")), rtol=1e-6)
