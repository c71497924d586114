"""A two-layer network in StableHLO and in TOSA."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kpad
from kpad.api import compile_artifact

STABLEHLO = """
func.func @main(%x: tensor<1x8x32xf32>, %w: tensor<1x32x32xf32>) -> tensor<1x8x32xf32> {
  %m = stablehlo.dot_general %x, %w, batching_dims = [0] x [0], contracting_dims = [2] x [1]
      : (tensor<1x8x32xf32>, tensor<1x32x32xf32>) -> tensor<1x8x32xf32>
  %h = stablehlo.tanh %m : tensor<1x8x32xf32>
  %n = stablehlo.dot_general %h, %w, batching_dims = [0] x [0], contracting_dims = [2] x [1]
      : (tensor<1x8x32xf32>, tensor<1x32x32xf32>) -> tensor<1x8x32xf32>
  %y = stablehlo.add %n, %x : tensor<1x8x32xf32>
  return %y : tensor<1x8x32xf32>
}
"""
TOSA = """
!rows = tensor<1x8x32xf32>
!square = tensor<1x32x32xf32>
func.func @main(%x: !rows, %w: !square) -> !rows {
  %z = "tosa.const"() <{values = dense<0.0> : tensor<1xf32>}> : () -> tensor<1xf32>
  %m = tosa.matmul %x, %w, %z, %z : (!rows, !square, tensor<1xf32>, tensor<1xf32>) -> !rows
  %h = tosa.tanh %m : (!rows) -> !rows
  %n = tosa.matmul %h, %w, %z, %z : (!rows, !square, tensor<1xf32>, tensor<1xf32>) -> !rows
  %y = tosa.add %n, %x : (!rows, !rows) -> !rows
  return %y : !rows
}
"""


@pytest.mark.parametrize("text", [STABLEHLO, TOSA], ids=["stablehlo", "tosa"])
def test_it_runs_on_the_matmul_kernel(tmp_path, text):
    path = tmp_path / "network.mlir"
    path.write_text(text)
    random = np.random.default_rng(0)
    x, w = random.standard_normal((1, 8, 32), "f"), random.standard_normal((1, 32, 32), "f")
    [y] = kpad.compile(path).run(None, {"arg0": x, "arg1": w})
    assert_allclose(y, np.tanh(x @ w) @ w + x, atol=1e-4)
    kernels = [dispatch.kernel for dispatch in compile_artifact(path).dispatches]
    assert sum(kernel.startswith("matmul") for kernel in kernels) == 2
