// DEFINE: %{target} = x86_64+avx512vnni
// DEFINE: %{select} = kpad-opt %s --kpad-form-dispatch-regions=target=%{target} --kpad-set-encodings \
// DEFINE:   --kpad-fuse-encodings --kpad-settle-encodings --kpad-select-kernels=target=%{target}
// RUN: %{select} --kpad-choose-storage=precision=int4 | filecheck %s
// REDEFINE: %{target} = x86_64+avx2
// RUN: %{select} --kpad-choose-storage=precision=int8 | filecheck %s --check-prefix=WIDE

// CHECK-LABEL: @whole_records(
// CHECK: kpad.plan = {activations = "int8-r192", {{.*}}weights = "int4-r192"}
// Its instruction would widen bytes anyway.
// WIDE-LABEL: @whole_records(
// WIDE: kpad.plan = {activations = "int16-r192", {{.*}}weights = "int8-r192"}
func.func @whole_records(%x: tensor<8x576xf32>, %c: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %w = arith.constant {kpad.weight = {format = "bf16"}} dense<0.5> : tensor<576x8xf32>
  %y = linalg.matmul ins(%x, %w : tensor<8x576xf32>, tensor<576x8xf32>) outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// CHECK-LABEL: @padding_would_cost_more(
// CHECK: kpad.plan = {activations = "int8", {{.*}}weights = "int4"}
func.func @padding_would_cost_more(%x: tensor<8x96xf32>, %c: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %w = arith.constant {kpad.weight = {format = "bf16"}} dense<0.5> : tensor<96x8xf32>
  %y = linalg.matmul ins(%x, %w : tensor<8x96xf32>, tensor<96x8xf32>) outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// CHECK-LABEL: @head(
// CHECK: kpad.plan = {activations = "int8", {{.*}}weights = "int8"}
func.func @head(%x: tensor<8x256xf32>, %c: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %w = arith.constant {kpad.weight = {format = "bf16"}} dense<0.5> : tensor<256x8xf32>
  %y = linalg.matmul {kpad.head} ins(%x, %w : tensor<8x256xf32>, tensor<256x8xf32>) outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}

// CHECK-LABEL: @tied(
// CHECK: kpad.plan = {activations = "int8", {{.*}}weights = "int4"}
func.func @tied(%x: tensor<8x256xf32>, %c: tensor<8x8xf32>) -> tensor<8x8xf32> {
  %w = arith.constant {kpad.weight = {format = "bf16", identity = "table"}} dense<0.5> : tensor<256x8xf32>
  %y = linalg.matmul ins(%x, %w : tensor<8x256xf32>, tensor<256x8xf32>) outs(%c : tensor<8x8xf32>) -> tensor<8x8xf32>
  return %y : tensor<8x8xf32>
}
