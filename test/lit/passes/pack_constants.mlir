// RUN: kpad-opt %s --kpad-pack-constants | filecheck %s
!t = tensor<2x3xi32>
!padded = tensor<2x3xi32, #kpad.layout<{k_dims = [1], zeros = 1}>>
!panels = tensor<2x3xi32, #kpad.layout<{k_dims = [0], panel = 2, panel_dim = 1}>>
!unresolved = tensor<2x3xi32, #kpad.matmul_k<{k_dims = [1]}>>

// CHECK-LABEL: @packs(
// CHECK{LITERAL}: dense<[[1, 2, 3, 0], [4, 5, 6, 0]]>
// CHECK-NEXT:     "kpad.packed"
// CHECK{LITERAL}: dense<[[[1, 2], [4, 5]], [[3, 0], [6, 0]]]>
// CHECK-NEXT:     "kpad.packed"
func.func @packs() -> (!padded, !panels) {
  %w = arith.constant dense<[[1, 2, 3], [4, 5, 6]]> : !t
  %a = "kpad.set_encoding"(%w) : (!t) -> !padded
  %b = "kpad.set_encoding"(%w) : (!t) -> !panels
  return %a, %b : !padded, !panels
}

// CHECK-LABEL: @leaves_arguments_and_unresolved_encodings(
// CHECK-COUNT-2: "kpad.set_encoding"
func.func @leaves_arguments_and_unresolved_encodings(%x: !t) -> (!padded, !unresolved) {
  %w = arith.constant dense<[[1, 2, 3], [4, 5, 6]]> : !t
  %a = "kpad.set_encoding"(%x) : (!t) -> !padded
  %b = "kpad.set_encoding"(%w) : (!t) -> !unresolved
  return %a, %b : !padded, !unresolved
}
