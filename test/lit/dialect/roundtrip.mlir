// RUN: kpad-opt %s | kpad-opt | filecheck %s
// RUN: iree-opt --irdl-file=%{irdl} %s | filecheck %s

// CHECK-LABEL: @set_and_unset(
// CHECK: %[[E:.+]] = "kpad.set_encoding"(%arg0) : (tensor<?x250xf32>) -> tensor<?x250xf32, #kpad.matmul_k<{k_dims = [1]}>>
// CHECK: "kpad.unset_encoding"(%[[E]]) : (tensor<?x250xf32, #kpad.matmul_k<{k_dims = [1]}>>) -> tensor<?x250xf32>
!encoded = tensor<?x250xf32, #kpad.matmul_k<{k_dims = [1]}>>
func.func @set_and_unset(%x: tensor<?x250xf32>) -> tensor<?x250xf32> {
  %e = "kpad.set_encoding"(%x) : (tensor<?x250xf32>) -> !encoded
  %y = "kpad.unset_encoding"(%e) : (!encoded) -> tensor<?x250xf32>
  return %y : tensor<?x250xf32>
}

// CHECK-LABEL: @signatures(
// CHECK-SAME: tensor<2x4x8xi8, #kpad.matmul_k<{k_dims = [2, 1]}>>
// CHECK-SAME: tensor<8x250xf16, #kpad.layout<{{.*}}k_dims = [1], zeros = 6
func.func private @signatures(tensor<2x4x8xi8, #kpad.matmul_k<{k_dims = [2, 1]}>>,
                              tensor<8x250xf16, #kpad.layout<{k_dims = [1], zeros = 6, gap = 32}>>)

// CHECK-LABEL: @packed(
// CHECK: "kpad.packed"(%arg0) : (tensor<3x5x8xf32>) -> tensor<5x20xf32, #kpad.layout<{k_dims = [0], panel = 8{{.*}}, panel_dim = 1
!panels = tensor<5x20xf32, #kpad.layout<{k_dims = [0], panel = 8, panel_dim = 1}>>
func.func @packed(%storage: tensor<3x5x8xf32>) -> !panels {
  %e = "kpad.packed"(%storage) : (tensor<3x5x8xf32>) -> !panels
  return %e : !panels
}
