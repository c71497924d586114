// The inner pass sees the outlined weight; kpad-opt puts it back so that its output stands alone.
// RUN: kpad-opt %s --kpad-outline-weights=min-elements=4 --print-op-stats 2>&1 | filecheck %s

// CHECK: arith.constant , 2
// CHECK: flow.tensor.constant , 1
// CHECK-LABEL: @outlines_only_large_constants_that_vary(
// CHECK: arith.constant dense<[1, 2, 3, 4]>
func.func @outlines_only_large_constants_that_vary() -> (tensor<4xi32>, tensor<2xi32>, tensor<64xi32>) {
  %large = arith.constant dense<[1, 2, 3, 4]> : tensor<4xi32>
  %small = arith.constant dense<[1, 2]> : tensor<2xi32>
  %splat = arith.constant dense<7> : tensor<64xi32>
  return %large, %small, %splat : tensor<4xi32>, tensor<2xi32>, tensor<64xi32>
}
