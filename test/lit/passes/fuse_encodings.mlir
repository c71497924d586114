// RUN: kpad-opt %s --kpad-form-dispatch-regions=target=x86_64+avx2 --kpad-set-encodings \
// RUN:   --kpad-propagate-encodings --kpad-fuse-encodings --verify-diagnostics | filecheck %s
!t = tensor<8x8xf32>

// One buffer serves a matmul that sums along rows, one that sums down columns, and an addition.
// CHECK-LABEL: @three_readers(
// CHECK:      %[[A:.+]] = flow.dispatch.region -> (tensor<8x8xf32, #kpad.matmul_k<{k_dims = [1]}>>)
// CHECK:        math.exp
// CHECK:        %[[E:.+]] = "kpad.set_encoding"
// CHECK-NEXT:   flow.return %[[E]]
// CHECK:      "kpad.unset_encoding"(%[[A]])
// CHECK:        linalg.matmul ins(%[[A]],
// CHECK:        "kpad.unset_encoding"(%[[A]])
// CHECK:        arith.addf
func.func @three_readers(%x: !t, %c: !t) -> !t {
  %a = math.exp %x : !t
  %p = linalg.matmul ins(%x, %a : !t, !t) outs(%c : !t) -> !t
  %q = linalg.matmul ins(%a, %x : !t, !t) outs(%p : !t) -> !t
  %y = arith.addf %q, %a : !t
  return %y : !t
}

// CHECK-LABEL: @element_cast(
// CHECK:      flow.dispatch.region -> (tensor<8x8xf32, #kpad.matmul_k<{k_dims = [1]}>>)
// CHECK:        arith.sitofp
func.func @element_cast(%x: tensor<8x8xi8>, %w: !t) -> !t {
  %a = arith.sitofp %x : tensor<8x8xi8> to !t
  %y = linalg.matmul ins(%a, %w : !t, !t) outs(%w : !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @reshape_that_merges_k(
// CHECK:      %[[A:.+]] = flow.dispatch.region -> (tensor<?x4096xf32, #kpad.matmul_k<{k_dims = [1]}>>
// CHECK:        math.exp
// CHECK:        %[[R:.+]] = tensor.collapse_shape
// CHECK-NEXT:   "kpad.set_encoding"(%[[R]])
// CHECK:      linalg.matmul ins(%[[A]],
func.func @reshape_that_merges_k(%x: tensor<?x1x32x128xf32>, %w: tensor<4096x8xf32>, %c: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %a = math.exp %x : tensor<?x1x32x128xf32>
  // expected-remark @+1 {{stops at tensor.collapse_shape}}
  %r = tensor.collapse_shape %a [[0, 1], [2, 3]] : tensor<?x1x32x128xf32> into tensor<?x4096xf32>
  %y = linalg.matmul ins(%r, %w : tensor<?x4096xf32>, tensor<4096x8xf32>) outs(%c : tensor<?x8xf32>) -> tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}

// CHECK-LABEL: @reshape_that_splits_k(
// CHECK:      flow.dispatch.region -> (tensor<8x2x4xf32, #kpad.matmul_k<{k_dims = [1, 2]}>>
// CHECK:        math.exp
// CHECK:        %[[R:.+]] = tensor.expand_shape
// CHECK-NEXT:   "kpad.set_encoding"(%[[R]])
func.func @reshape_that_splits_k(%x: !t, %w: tensor<2x4x8xf32>) -> !t {
  %a = math.exp %x : !t
  // expected-remark @+1 {{stops at tensor.expand_shape}}
  %r = tensor.expand_shape %a [[0], [1, 2]] output_shape [8, 2, 4] : !t into tensor<8x2x4xf32>
  %y = linalg.contract indexing_maps = [affine_map<(m, n, h, d) -> (m, h, d)>, affine_map<(m, n, h, d) -> (h, d, n)>, affine_map<(m, n, h, d) -> (m, n)>]
      ins(%r, %w : tensor<8x2x4xf32>, tensor<2x4x8xf32>) outs(%x : !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @heads_transposed_and_merged(
// CHECK:      flow.dispatch.region -> (tensor<8x8xf32, #kpad.matmul_k<{k_dims = [1]}>>
// CHECK:        math.exp
// CHECK:        linalg.transpose
// CHECK-NEXT:   tensor.collapse_shape
// CHECK-NEXT:   "kpad.set_encoding"
func.func @heads_transposed_and_merged(%x: tensor<2x8x4xf32>, %w: !t) -> !t {
  %a = math.exp %x : tensor<2x8x4xf32>
  %empty = tensor.empty() : tensor<8x2x4xf32>
  %t = linalg.transpose ins(%a : tensor<2x8x4xf32>) outs(%empty : tensor<8x2x4xf32>) permutation = [1, 0, 2]
  // expected-remark @+1 {{stops at tensor.collapse_shape}}
  %r = tensor.collapse_shape %t [[0], [1, 2]] : tensor<8x2x4xf32> into !t
  %y = linalg.matmul ins(%r, %w : !t, !t) outs(%w : !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @reshape_shared_with_a_residual(
// CHECK:      %[[A:.+]] = flow.dispatch.region -> (tensor<8x8xf32, #kpad.matmul_k<{k_dims = [1]}>>
// CHECK:        tensor.collapse_shape
// CHECK:      linalg.matmul ins(%[[A]],
func.func @reshape_shared_with_a_residual(%x: tensor<2x4x8xf32>, %w: !t) -> !t {
  %a = math.exp %x : tensor<2x4x8xf32>
  %r = tensor.collapse_shape %a [[0, 1], [2]] : tensor<2x4x8xf32> into !t
  %y = linalg.matmul ins(%r, %w : !t, !t) outs(%r : !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @operand_is_also_a_result(
// CHECK:      %[[A:.+]] = flow.dispatch.region -> (tensor<8x8xf32>)
// CHECK:      "kpad.set_encoding"(%[[A]])
func.func @operand_is_also_a_result(%x: !t) -> (!t, !t) {
  %a = math.exp %x : !t
  // expected-remark-re @+1 {{not fused: func.return at {{.*}} needs the plain tensor}}
  %y = linalg.matmul ins(%a, %x : !t, !t) outs(%x : !t) -> !t
  return %a, %y : !t, !t
}
