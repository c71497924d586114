// RUN: kpad-opt %s --split-input-file --kpad-share-kernels | filecheck %s
!row = tensor<8xf32>

// CHECK-LABEL:   @many_steps(
// CHECK-COUNT-5:   tensor.extract_slice %arg0[%{{.+}}, 0]
func.func @many_steps(%x: tensor<9x8xf32>) -> (!row, !row, !row, !row, !row) {
  %r0 = flow.dispatch.region -> (!row) attributes {kpad.kernel = {name = "rows", lanes = 8}} {
    %row = tensor.extract_slice %x[1, 0] [1, 8] [1, 1] : tensor<9x8xf32> to !row
    flow.return %row : !row
  }
  %r1 = flow.dispatch.region -> (!row) attributes {kpad.kernel = {name = "rows", lanes = 8}} {
    %row = tensor.extract_slice %x[2, 0] [1, 8] [1, 1] : tensor<9x8xf32> to !row
    flow.return %row : !row
  }
  %r2 = flow.dispatch.region -> (!row) attributes {kpad.kernel = {name = "rows", lanes = 8}} {
    %row = tensor.extract_slice %x[3, 0] [1, 8] [1, 1] : tensor<9x8xf32> to !row
    flow.return %row : !row
  }
  %r3 = flow.dispatch.region -> (!row) attributes {kpad.kernel = {name = "rows", lanes = 8}} {
    %row = tensor.extract_slice %x[4, 0] [1, 8] [1, 1] : tensor<9x8xf32> to !row
    flow.return %row : !row
  }
  %r4 = flow.dispatch.region -> (!row) attributes {kpad.kernel = {name = "rows", lanes = 8}} {
    %row = tensor.extract_slice %x[5, 0] [1, 8] [1, 1] : tensor<9x8xf32> to !row
    flow.return %row : !row
  }
  return %r0, %r1, %r2, %r3, %r4 : !row, !row, !row, !row, !row
}

// -----
!row = tensor<8xf32>

// CHECK-LABEL: @few_steps(
// CHECK:         tensor.extract_slice %arg0[1, 0]
// CHECK:         tensor.extract_slice %arg0[2, 0]
func.func @few_steps(%x: tensor<9x8xf32>) -> (!row, !row) {
  %r0 = flow.dispatch.region -> (!row) attributes {kpad.kernel = {name = "rows", lanes = 8}} {
    %row = tensor.extract_slice %x[1, 0] [1, 8] [1, 1] : tensor<9x8xf32> to !row
    flow.return %row : !row
  }
  %r1 = flow.dispatch.region -> (!row) attributes {kpad.kernel = {name = "rows", lanes = 8}} {
    %row = tensor.extract_slice %x[2, 0] [1, 8] [1, 1] : tensor<9x8xf32> to !row
    flow.return %row : !row
  }
  return %r0, %r1 : !row, !row
}
