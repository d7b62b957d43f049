// RUN: transroad-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: scan is not one of pointwise, reduction
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) scan [d0 < 4] {
}
// -----
// CHECK: a pointwise kernel cannot have the axes r0
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [r0 < 4] {
}
// -----
// CHECK: extents may use only sizes
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < n] {
}
// -----
// CHECK: 0 kernel.reduce in a reduction
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) reduction [r0 < 4] {
}
// -----
// CHECK: kernel.load mentions d1, which is no axis, size or index
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d1] : f32
}
// -----
// CHECK: kernel.load: the buffer holds f32
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : f16
}
// -----
// CHECK: only outputs can be stored to
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : f32
  kernel.store %x, %0 at [d0]
}
// -----
// CHECK: an output is read
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %y at [d0] : f32
}
// -----
// CHECK: a store needs one offset for each of its values
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : f32
  kernel.store %y, %0 at [0]
}
// -----
// CHECK: an operand of kernel.contract may vary only along kn
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) contraction [m < 2, n < 2, k < 2] {
  %0 = kernel.load %x at [2*m + k] : f32
  %1 = kernel.contract %0, %0 : f32
}
// -----
// CHECK: unknown kernel 'missing'
func.func @f(%x: tensor<4xf32>) {
  %0 = kernel.call @missing %x : tensor<4xf32>
  func.return
}
// -----
// CHECK: @k takes 1 inputs, 1 outputs and 0 sizes
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
}
func.func @f(%x: tensor<4xf32>) {
  %0 = kernel.call @k %x, %x : tensor<4xf32>
  func.return
}
// -----
// CHECK: @k takes !kernel.buffer<f32, 4>, not !kernel.buffer<f32, 5>
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
}
func.func @f(%x: tensor<5xf32>) {
  %0 = kernel.call @k %x : tensor<5xf32>
  func.return
}
