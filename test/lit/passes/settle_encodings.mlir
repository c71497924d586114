// DEFINE: %{fuse} = kpad-opt %s --kpad-form-dispatch-regions=target=x86_64+avx2 \
// DEFINE:   --kpad-set-encodings --kpad-propagate-encodings --kpad-fuse-encodings
// RUN: %{fuse} --kpad-settle-encodings=target=x86_64+avx2 | filecheck %s
// RUN: %{fuse} --kpad-settle-encodings='padding=always target=x86_64+avx2' | filecheck %s --check-prefix=ALWAYS
!t = tensor<2x2xf32>

// CHECK-LABEL: @argument_read_twice(
// CHECK-NOT:   encoding"
// CHECK:       linalg.matmul {{.*}}it is an argument{{.*}} ins(%arg0, %arg1 :
// ALWAYS-LABEL: @argument_read_twice(
// ALWAYS:      %[[COPY:.+]] = flow.dispatch.region
// ALWAYS-NEXT:   "kpad.set_encoding"(%arg0)
// ALWAYS-COUNT-2: ins(%[[COPY]],
func.func @argument_read_twice(%x: !t, %w: !t, %c: !t) -> !t {
  %p = linalg.matmul ins(%x, %w : !t, !t) outs(%c : !t) -> !t
  %y = linalg.matmul ins(%x, %w : !t, !t) outs(%p : !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @views_of_a_constant_are_folded(
// CHECK:       %[[C:.+]] = arith.constant dense<{{.*}}[3.000000e+00, 5.000000e+00], [4.000000e+00, 6.000000e+00]
// CHECK-NEXT:  %[[E:.+]] = "kpad.set_encoding"(%[[C]])
// CHECK-NOT:   linalg.transpose
// CHECK:       ins(%arg0, %[[E]] :
func.func @views_of_a_constant_are_folded(%x: !t) -> !t {
  %w = arith.constant dense<[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]> : tensor<3x2xf32>
  %s = tensor.extract_slice %w[1, 0] [2, 2] [1, 1] : tensor<3x2xf32> to !t
  %empty = tensor.empty() : !t
  %t = linalg.transpose ins(%s : !t) outs(%empty : !t) permutation = [1, 0]
  %y = linalg.matmul ins(%x, %t : !t, !t) outs(%x : !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @one_buffer_for_two_layouts(
// CHECK:       %[[A:.+]] = flow.dispatch.region -> (tensor<2x2xf32, #kpad.matmul_k<{k_dims = [1]}>>)
// CHECK:       flow.dispatch.region
// CHECK-NEXT:    %[[PLAIN:.+]] = "kpad.unset_encoding"(%[[A]])
// CHECK-NEXT:    ins(%[[A]], %[[PLAIN]] :
func.func @one_buffer_for_two_layouts(%x: !t) -> !t {
  %a = math.exp %x : !t
  %y = linalg.matmul ins(%a, %a : !t, !t) outs(%x : !t) -> !t
  return %y : !t
}

// Padding the loop's value would take a copy before the loop and one after it.
// CHECK-LABEL: @loop_between_caller_and_caller(
// CHECK-NOT:   #kpad
// ALWAYS-LABEL: @loop_between_caller_and_caller(
// ALWAYS:      scf.for {{.*}}#kpad.matmul_k
func.func @loop_between_caller_and_caller(%x: !t, %w: !t, %n: index, %step: index) -> !t {
  %y = scf.for %i = %step to %n step %step iter_args(%h = %x) -> !t {
    %p = linalg.matmul ins(%h, %w : !t, !t) outs(%w : !t) -> !t
    scf.yield %p : !t
  }
  return %y : !t
}

// ALWAYS-LABEL: @public_result(%arg0: tensor<2x2xf32>) -> tensor<2x2xf32>
// ALWAYS-NEXT:  return %arg0
// CHECK-LABEL:  @public_result(
!encoded = tensor<2x2xf32, #kpad.matmul_k<{k_dims = [1]}>>
func.func @public_result(%x: !t) -> !encoded {
  %e = "kpad.set_encoding"(%x) : (!t) -> !encoded
  return %e : !encoded
}
