// RUN: kpad-opt %s --kpad-round-products | filecheck %s
#all = affine_map<(i) -> (i)>

// CHECK-LABEL: @product_before_a_subtraction(
// CHECK:         %[[ZERO:.+]] = arith.constant -0.0
// CHECK-NEXT:    %[[PRODUCT:.+]] = math.fma %{{.+}}, %{{.+}}, %[[ZERO]]
// CHECK-NEXT:    arith.subf %[[PRODUCT]]
func.func @product_before_a_subtraction(%x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %r = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel"]}
      ins(%x : tensor<8xf32>) outs(%y : tensor<8xf32>) {
  ^bb0(%a: f32, %b: f32):
    %product = arith.mulf %a, %a : f32
    %rest = arith.subf %product, %b : f32
    linalg.yield %rest : f32
  } -> tensor<8xf32>
  return %r : tensor<8xf32>
}

// CHECK-LABEL: @product_that_may_contract(
// CHECK:         arith.mulf
// CHECK-NOT:     math.fma
func.func @product_that_may_contract(%x: tensor<8xf32>, %y: tensor<8xf32>) -> tensor<8xf32> {
  %r = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel"]}
      ins(%x : tensor<8xf32>) outs(%y : tensor<8xf32>) {
  ^bb0(%a: f32, %b: f32):
    %product = arith.mulf %a, %a fastmath<contract> : f32
    %rest = arith.subf %product, %b : f32
    linalg.yield %rest : f32
  } -> tensor<8xf32>
  return %r : tensor<8xf32>
}

// CHECK-LABEL: @term_of_a_sum(
// CHECK:         arith.mulf
// CHECK-NOT:     math.fma
func.func @term_of_a_sum(%x: tensor<8xf32>, %start: tensor<f32>) -> tensor<f32> {
  %r = linalg.generic {indexing_maps = [#all, affine_map<(i) -> ()>], iterator_types = ["reduction"]}
      ins(%x : tensor<8xf32>) outs(%start : tensor<f32>) {
  ^bb0(%a: f32, %sum: f32):
    %product = arith.mulf %a, %a : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<f32>
  return %r : tensor<f32>
}
