// The IRDL file rejects these by itself, with no Python.
// RUN: iree-opt --irdl-file=%{irdl} --split-input-file --verify-diagnostics %s

func.func @scalar(%x: f32) {
  // expected-error @+1 {{expected base type 'builtin.tensor'}}
  %e = "kpad.set_encoding"(%x) : (f32) -> tensor<4xf32, #kpad.matmul_k<{k_dims = [0]}>>
  return
}

// -----

// expected-error @+1 {{expected base attribute 'builtin.dictionary'}}
func.func private @list(tensor<4xf32, #kpad.matmul_k<[0]>>)

// -----

func.func @unknown(%x: tensor<4xf32>) {
  // expected-error @+1 {{unregistered operation 'kpad.pad'}}
  %e = "kpad.pad"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}
