// RUN: transroad-opt %s -p expand-copies | filecheck %s

// CHECK:      kernel.func @[[COPY:\w+]]({{.*}} pointwise [d0 < 6]
// CHECK:      kernel.func @[[CONVERT:\w+]]({{.*}} pointwise [d0 < 3, d1 < 2]
// CHECK-NEXT:   kernel.load %{{.+}} at [3*d1 + d0]
// CHECK-NEXT:   kernel.store %{{.+}} at [2*d0 + d1]
func.func @main(
    %x: tensor<2x3xf32>,
    %same: !ge.ref<tensor<2x3xf32>>,
    %other: !ge.ref<tensor<2x3xf32, #ge.layout<d1, d0>>>
) {
  task.copy %x -> %same   // CHECK: task.launch @[[COPY]] %x -> %same
  task.copy %x -> %other  // CHECK-NEXT: task.launch @[[CONVERT]] %x -> %other
  func.return
}

// CHECK-LABEL: @a_copy_that_splits_no_segment_stays
func.func @a_copy_that_splits_no_segment_stays(%x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  task.copy %x -> %r  // CHECK-NEXT: task.copy
  func.return
}

// CHECK-LABEL: @a_copy_onto_itself_stays
func.func @a_copy_onto_itself_stays(%x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  task.copy %x -> %r  // CHECK-NEXT: task.launch
  task.copy %r -> %r  // CHECK-NEXT: task.copy
  func.return
}
