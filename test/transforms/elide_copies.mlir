// RUN: transroad-opt %s -p resolve-aliases | filecheck %s

!t = tensor<4xf32>
!r = !ge.ref<!t>
ge.variable @w : !t

// CHECK: kernel.func @negate({{.*}} in_place {
kernel.func @negate(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : f32
  %1 = arith.negf %0 : f32
  kernel.store %y, %1 at [d0]
}
// CHECK: kernel.func @reverse({{.*}} [d0 < 4] {
kernel.func @reverse(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [3 - d0] : f32
  kernel.store %y, %0 at [d0]
}

// CHECK-LABEL: @an_update_is_done_in_place
// CHECK-NEXT:  %w = ge.ref @w
// CHECK-NEXT:  task.launch @negate %w -> %w
// CHECK-NEXT:  func.return
func.func @an_update_is_done_in_place() {
  %w = ge.ref @w : !r
  %old = task.alloc : !r
  task.copy %w -> %old
  %new = task.alloc : !r
  task.launch @negate %old -> %new
  task.copy %new -> %w
  func.return
}

// CHECK-LABEL: @a_kernel_that_reads_other_points_keeps_one_copy
// CHECK:       task.launch @reverse %w -> %new
// CHECK-NEXT:  task.copy %new -> %w
func.func @a_kernel_that_reads_other_points_keeps_one_copy() {
  %w = ge.ref @w : !r
  %old = task.alloc : !r
  task.copy %w -> %old
  %new = task.alloc : !r
  task.launch @reverse %old -> %new
  task.copy %new -> %w
  func.return
}
