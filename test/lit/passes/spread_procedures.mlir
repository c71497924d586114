// RUN: kpad-opt %s --kpad-spread-procedures=target=rocm | filecheck %s
// RUN: kpad-opt %s --kpad-spread-procedures=target=vulkan | filecheck %s --check-prefix=SPIRV
// RUN: kpad-opt %s --kpad-spread-procedures=target=cpu | filecheck %s --check-prefix=KEPT
// KEPT-NOT: gpu.thread_id

// CHECK: workgroup_size = [64, 1, 1]
// CHECK: arith.ceildivui
// CHECK: func.func @count({{.*}}: !stream.binding, [[N:%\w+]]: index) attributes {translation_info
// CHECK: memref<1xi64, #gpu.address_space<private>>
// CHECK: gpu.thread_id
// CHECK: arith.cmpi ult, {{.*}}, [[N]]
// CHECK: scf.if
// CHECK: stream.binding.subspan {{.*}} memref<70xi64, strided<[1], offset: ?>>
// SPIRV: memref<2xi32, #spirv.storage_class<Function>>
// SPIRV: stream.binding.subspan {{.*}} memref<70xi64>
stream.executable private @count {
  stream.executable.export public @count workgroups(%n: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %n, %one, %one : index, index, index
  }
  builtin.module {
    func.func @count(%binding: !stream.binding) {
      %cell = memref.alloca() : memref<1xi64>
      %zero = arith.constant 0 : index
      %result = stream.binding.subspan %binding[%zero] : !stream.binding -> memref<70xi64>
      %instance = stream.dispatch.workgroup.id[0] : index
      %number = arith.index_cast %instance : index to i64
      memref.store %number, %cell[%zero] : memref<1xi64>
      %again = memref.load %cell[%zero] : memref<1xi64>
      memref.store %again, %result[%instance] : memref<70xi64>
      return
    }
  }
}

// CHECK: flow.dispatch @count::@count[%c70](%c70)
func.func @main() -> tensor<70xi64> {
  %n = arith.constant 70 : index
  %y = flow.dispatch @count::@count[%n]() : () -> tensor<70xi64>
  return %y : tensor<70xi64>
}
