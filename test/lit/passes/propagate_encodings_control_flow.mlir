// RUN: kpad-opt %s --kpad-set-encodings --kpad-propagate-encodings | filecheck %s
!t = tensor<8x8xf32>

// The carried value is encoded where it is made, and the invariant one before the loop.
// CHECK-LABEL: @for(
// CHECK-DAG: %[[W:.+]] = "kpad.set_encoding"(%arg1)
// CHECK-DAG: %[[X:.+]] = "kpad.set_encoding"(%arg0)
// CHECK:     %[[LOOP:.+]] = scf.for {{.*}} iter_args(%[[H:.+]] = %[[X]]) -> (tensor<8x8xf32, #kpad.matmul_k<{k_dims = [1]}>>)
// CHECK-NEXT:  %[[P:.+]] = linalg.matmul ins(%[[H]], %[[W]] :
// CHECK-NEXT:  %[[NEXT:.+]] = "kpad.set_encoding"(%[[P]])
// CHECK-NEXT:  scf.yield %[[NEXT]]
// CHECK:     %[[Y:.+]] = "kpad.unset_encoding"(%[[LOOP]])
// CHECK:     return %[[Y]]
func.func @for(%x: !t, %w: !t, %c: !t, %n: index, %step: index) -> !t {
  %y = scf.for %i = %step to %n step %step iter_args(%h = %x) -> !t {
    %p = linalg.matmul ins(%h, %w : !t, !t) outs(%c : !t) -> !t
    scf.yield %p : !t
  }
  return %y : !t
}

// CHECK-LABEL: @while(
// CHECK:     %[[X:.+]] = "kpad.set_encoding"(%arg0)
// CHECK:     scf.while (%[[H:.+]] = %[[X]])
// CHECK-NEXT:  scf.condition(%arg3) %[[H]]
// CHECK:     ^bb0(%[[G:.+]]: tensor<8x8xf32, #kpad.matmul_k<{k_dims = [1]}>>
// CHECK-NEXT:  linalg.matmul ins(%[[G]],
func.func @while(%x: !t, %w: !t, %c: !t, %more: i1) -> !t {
  %y = scf.while (%h = %x) : (!t) -> !t {
    scf.condition(%more) %h : !t
  } do {
  ^bb0(%g: !t):
    %p = linalg.matmul ins(%g, %w : !t, !t) outs(%c : !t) -> !t
    scf.yield %p : !t
  }
  return %y : !t
}

// CHECK-LABEL: @if(
// CHECK:     %[[A:.+]] = scf.if
// CHECK-NEXT:  %[[E:.+]] = "kpad.set_encoding"(%arg0)
// CHECK-NEXT:  scf.yield %[[E]]
// CHECK:       %[[F:.+]] = "kpad.set_encoding"(%arg1)
// CHECK-NEXT:  scf.yield %[[F]]
// CHECK:     linalg.matmul ins(%[[A]],
func.func @if(%x: !t, %w: !t, %which: i1) -> !t {
  %a = scf.if %which -> !t { scf.yield %x : !t } else { scf.yield %w : !t }
  %y = linalg.matmul ins(%a, %w : !t, !t) outs(%x : !t) -> !t
  return %y : !t
}

// CHECK-LABEL: private @produce(
// CHECK-SAME:  %arg0: tensor<8x8xf32>) -> tensor<8x8xf32, #kpad.matmul_k<{k_dims = [1]}>>
// CHECK:       math.exp
// CHECK-NEXT:  "kpad.set_encoding"
func.func private @produce(%x: !t) -> !t {
  %y = math.exp %x : !t
  return %y : !t
}

// CHECK-LABEL: private @consume(
// CHECK-NEXT:  linalg.matmul ins(%arg0, %arg1 :
func.func private @consume(%a: !t, %w: !t, %c: !t) -> !t {
  %y = linalg.matmul ins(%a, %w : !t, !t) outs(%c : !t) -> !t
  return %y : !t
}

// A public signature stays plain.
// CHECK-LABEL: @calls(%arg0: tensor<8x8xf32>) -> tensor<8x8xf32>
// CHECK: %[[A:.+]] = call @produce
// CHECK: %[[W:.+]] = "kpad.set_encoding"(%arg0)
// CHECK: call @consume(%[[A]], %[[W]], %arg0)
func.func @calls(%x: !t) -> !t {
  %a = call @produce(%x) : (!t) -> !t
  %y = call @consume(%a, %x, %x) : (!t, !t, !t) -> !t
  return %y : !t
}

// CHECK-LABEL: @state : tensor<8x8xf32, #kpad.matmul_k<{k_dims = [1]}>>
// CHECK-NEXT: util.initializer
// CHECK:        "kpad.set_encoding"
// CHECK-NEXT:   util.global.store
util.global private mutable @state = dense<1.0> : !t
util.global private @weight = dense<2.0> : !t
// CHECK-LABEL: @shared = {{.*}} : tensor<8x8xf32>
util.global public mutable @shared = dense<3.0> : !t

// CHECK-LABEL: @globals(
// CHECK: %[[S:.+]] = util.global.load @state
// CHECK: %[[SHARED:.+]] = util.global.load @shared
// CHECK: %[[C:.+]] = arith.constant dense<2.0
// CHECK: %[[W:.+]] = "kpad.set_encoding"(%[[C]])
// CHECK: %[[P:.+]] = linalg.matmul ins(%[[S]], %[[W]] :
// CHECK: %[[E:.+]] = "kpad.set_encoding"(%[[P]])
// CHECK: util.global.store %[[E]], @state
// CHECK: "kpad.set_encoding"(%[[SHARED]])
func.func @globals(%c: !t) -> !t {
  %s = util.global.load @state : !t
  %w = util.global.load @weight : !t
  %shared = util.global.load @shared : !t
  %p = linalg.matmul ins(%s, %w : !t, !t) outs(%c : !t) -> !t
  util.global.store %p, @state : !t
  %y = linalg.matmul ins(%shared, %c : !t, !t) outs(%c : !t) -> !t
  return %y : !t
}
