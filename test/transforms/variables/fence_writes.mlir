// RUN: transroad-opt %s -p fence-writes | filecheck %s

!t = tensor<4xf32>
!i = tensor<1xi64>
ge.variable @w : !t

// CHECK-LABEL: func.func @a_write_waits_for_a_later_lookup
// CHECK-NOT: ge.assign
// CHECK: %[[PROBE:.+]] = ge.gather %{{.+}}, %i {{.*}} tensor<1xi1>
// CHECK-NEXT: ge.fence %[[PROBE]] final
// CHECK: ge.gather %x, %i
// CHECK-NEXT: ge.assign %w, %x
func.func @a_write_waits_for_a_later_lookup(%x: !t, %i: !i) -> tensor<1xf32> {
  %w = ge.ref @w : !ge.ref<!t>
  ge.assign %w, %x : !t
  %new = ge.read %w : !t
  %y = ge.gather %new, %i at [i0] : (!t, !i) -> tensor<1xf32>
  func.return %y : tensor<1xf32>
}

// CHECK-LABEL: func.func @a_scatter_follows_the_check_of_its_indices
// CHECK: ge.fence
// CHECK: ge.scatter
// CHECK-NEXT: ge.assign
func.func @a_scatter_follows_the_check_of_its_indices(%x: tensor<1xf32>, %i: !i) {
  %w = ge.ref @w : !ge.ref<!t>
  %old = ge.read %w : !t
  %new = ge.scatter %old, %x, %i at [i0] : (!t, tensor<1xf32>, !i) -> !t
  ge.assign %w, %new : !t
  func.return
}

// CHECK-LABEL: func.func @what_cannot_fail_gets_no_fence
// CHECK-NOT: ge.fence
func.func @what_cannot_fail_gets_no_fence(%x: !t) {
  %w = ge.ref @w : !ge.ref<!t>
  %y = ge.div %x, %x : !t
  ge.assign %w, %y : !t
  func.return
}

// CHECK-LABEL: func.func @what_writes_nothing_gets_none
// CHECK-NOT: ge.fence
func.func @what_writes_nothing_gets_none(%i: !i) -> !i {
  %y = ge.div %i, %i : !i
  func.return %y : !i
}
