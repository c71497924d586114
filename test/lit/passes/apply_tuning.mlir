// RUN: kpad-opt %s --kpad-set-encodings --kpad-form-dispatch-regions=target=x86_64+avx2 --kpad-fuse-encodings \
// RUN:   --kpad-select-kernels=target=x86_64+avx2 \
// RUN:   --kpad-apply-tuning="log=%S/Inputs/tuning.jsonl target=x86_64+avx2" \
// RUN:   --kpad-resolve-encodings=target=x86_64+avx2 | filecheck %s

// CHECK-LABEL: @takes_the_schedule_and_its_gap(
// CHECK:       flow.dispatch.region {{.*}}gap = 16{{.*}} name = "rows"
// CHECK:       flow.dispatch.region {{.*}} name = "matmul"{{.*}} tile_rows = 4 : i64, tile_vectors = 3 : i64, unroll = 8
func.func @takes_the_schedule_and_its_gap(%x: tensor<20x64xf32>, %w: tensor<64x48xf32>, %c: tensor<20x48xf32>) -> tensor<20x48xf32> {
  %a = math.exp %x : tensor<20x64xf32>
  %y = linalg.matmul ins(%a, %w : tensor<20x64xf32>, tensor<64x48xf32>) outs(%c : tensor<20x48xf32>) -> tensor<20x48xf32>
  return %y : tensor<20x48xf32>
}

// CHECK-LABEL: @another_shape_keeps_its_default(
// CHECK-NOT:   gap = 16
// CHECK:       flow.dispatch.region {{.*}} name = "matmul", tile_rows = 6
func.func @another_shape_keeps_its_default(%x: tensor<21x64xf32>, %w: tensor<64x48xf32>, %c: tensor<21x48xf32>) -> tensor<21x48xf32> {
  %a = math.exp %x : tensor<21x64xf32>
  %y = linalg.matmul ins(%a, %w : tensor<21x64xf32>, tensor<64x48xf32>) outs(%c : tensor<21x48xf32>) -> tensor<21x48xf32>
  return %y : tensor<21x48xf32>
}
