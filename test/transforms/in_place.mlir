// RUN: transroad-opt %s -p fuse,lower-to-tasks,resolve-aliases | transroad-opt | filecheck %s

!t = tensor<4x4xf32>

// CHECK: kernel.func @neg{{.*}} pointwise [d0 < 16] in_place {
// CHECK: kernel.func @exp{{.*}} pointwise [d0 < 16] {
func.func @only_a_kernel_that_is_launched_in_place_is_marked(%r: !ge.ref<!t>, %x: !t) -> !t {
  %old = ge.read %r : !t
  %new = ge.neg %old : !t
  ge.assign %r, %new : !t
  %y = ge.exp %x : !t
  func.return %y : !t
}
