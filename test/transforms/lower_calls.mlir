// RUN: transroad-opt %s -p lower-to-tasks | filecheck %s

!t = tensor<4xf32>

kernel.func @first(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [] {
  %0 = kernel.load %x at [0] : f32
  kernel.store %y, %0 at [0]
}

// CHECK-LABEL: @a_partial_kernel_starts_from_a_copy
// CHECK-NEXT:  %y = task.alloc
// CHECK-NEXT:  task.copy %base -> %y
// CHECK-NEXT:  task.launch @first %x -> %y partial
// CHECK-NEXT:  func.return %y
func.func @a_partial_kernel_starts_from_a_copy(%x: !t, %base: !t) -> !t {
  %y = kernel.call @first %x, %base partial : !t
  func.return %y : !t
}
