// DEFINE: %{select} = kpad-opt %s --kpad-form-dispatch-regions=target=x86_64+avx2 --kpad-set-encodings \
// DEFINE:   --kpad-fuse-encodings --kpad-settle-encodings --kpad-select-kernels=target=x86_64+avx2
// RUN: %{select} --kpad-choose-storage | filecheck %s
// RUN: %{select} --kpad-choose-storage=precision=int8 | filecheck %s --check-prefix=INT8

// By default no value may change, and no narrower type holds 0.1.
// CHECK-LABEL: @floats(
// CHECK-NOT: storage
// INT8-LABEL: @floats(
// INT8: linalg.matmul {{.*}}8x64xf32, {{.*}}storage = "int8"{{.*}}64x8xf32, {{.*}}storage = "int8"
func.func @floats(%x: tensor<8x64xf32>, %c: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %a = math.exp %x : tensor<8x64xf32>
  %w = arith.constant dense<0.1> : tensor<64x8xf32>
  %y = linalg.matmul ins(%a, %w : tensor<8x64xf32>, tensor<64x8xf32>) outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// CHECK-LABEL: @bytes(
// CHECK: linalg.matmul {{.*}}7x8xi8, {{.*}}zeros = 1{{.*}}k_tile = 4
func.func @bytes(%x: tensor<8x7xi8>, %c: tensor<8x8xi32>) -> tensor<8x8xi32> {
  %w = arith.constant dense<3> : tensor<7x8xi8>
  %y = linalg.matmul ins(%x, %w : tensor<8x7xi8>, tensor<7x8xi8>) outs(%c : tensor<8x8xi32>) -> tensor<8x8xi32>
  return %y : tensor<8x8xi32>
}
