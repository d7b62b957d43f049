// RUN: transroad-opt %s -p expand-rows,canonicalize,fuse,lower-to-tasks,resolve-aliases | filecheck %s

// Where GraphEngine inserts refs and deletes them again, resolve-aliases lets a producer write
// straight into the variable.

!t = tensor<8x8xf32>
!rows = tensor<2x8xf32>
ge.variable @a : !t
ge.variable @b : !t

// CHECK-LABEL: func.func @an_assigned_constant
// CHECK-NEXT:  ge.ref
// CHECK-NEXT:  task.launch @{{.+}} -> %a
// CHECK-NEXT:  func.return
func.func @an_assigned_constant() {
  %a = ge.ref @a : !ge.ref<!t>
  %one = ge.constant 1.0 : !t
  ge.assign %a, %one : !t
  func.return
}

// CHECK-LABEL: func.func @a_later_reader_sees_the_update
// CHECK-NEXT:  ge.ref
// CHECK-NEXT:  task.launch @{{.+}} %a, %x -> %a
// CHECK-NEXT:  task.alloc
// CHECK-NEXT:  task.launch @{{.+}} %x, %a -> %y
func.func @a_later_reader_sees_the_update(%x: !t) -> !t {
  %a = ge.ref @a : !ge.ref<!t>
  %old = ge.read %a : !t
  %new = ge.sub %old, %x : !t
  ge.assign %a, %new : !t
  %now = ge.read %a : !t
  %y = ge.matmul %x, %now : !t
  func.return %y : !t
}

// CHECK-LABEL: func.func @four_updates_in_a_chain
// CHECK-NEXT:  ge.ref
// CHECK-COUNT-4: task.launch @{{.+}} %a, %x -> %a
// CHECK-NEXT:  func.return
func.func @four_updates_in_a_chain(%x: !t) {
  %a = ge.ref @a : !ge.ref<!t>
  %0 = ge.read %a : !t
  %1 = ge.add %0, %x : !t
  ge.assign %a, %1 : !t
  %2 = ge.read %a : !t
  %3 = ge.mul %2, %x : !t
  ge.assign %a, %3 : !t
  %4 = ge.read %a : !t
  %5 = ge.sub %4, %x : !t
  ge.assign %a, %5 : !t
  %6 = ge.read %a : !t
  %7 = ge.div %6, %x : !t
  ge.assign %a, %7 : !t
  func.return
}

// CHECK-LABEL: func.func @a_swap_keeps_one_copy
// CHECK:       %[[KEPT:.+]] = task.alloc
// CHECK-NEXT:  task.copy %a -> %[[KEPT]]
// CHECK-NEXT:  task.copy %b -> %a
// CHECK-NEXT:  task.copy %[[KEPT]] -> %b
func.func @a_swap_keeps_one_copy() {
  %a = ge.ref @a : !ge.ref<!t>
  %b = ge.ref @b : !ge.ref<!t>
  %x = ge.read %a : !t
  %y = ge.read %b : !t
  ge.assign %a, %y : !t
  ge.assign %b, %x : !t
  func.return
}

// CHECK-LABEL: func.func @disjoint_rows_move_in_place
// CHECK-NEXT:  ge.ref
// CHECK-NEXT:  task.launch @{{.+}} %a -> %a partial
// CHECK-NEXT:  func.return
func.func @disjoint_rows_move_in_place() {
  %a = ge.ref @a : !ge.ref<!t>
  %from = ge.rows %a start [0] : !ge.ref<!rows>
  %to = ge.rows %a start [2] : !ge.ref<!rows>
  %x = ge.read %from : !rows
  ge.assign %to, %x : !rows
  func.return
}

// CHECK-LABEL: func.func @overlapping_rows_do_not
// CHECK-NOT:   task.launch @{{.+}} %a -> %a
// CHECK:       task.alloc
// CHECK-NOT:   task.launch @{{.+}} %a -> %a
// CHECK:       func.return
func.func @overlapping_rows_do_not() {
  %a = ge.ref @a : !ge.ref<!t>
  %from = ge.rows %a start [0] : !ge.ref<!rows>
  %to = ge.rows %a start [1] : !ge.ref<!rows>
  %x = ge.read %from : !rows
  ge.assign %to, %x : !rows
  func.return
}

// CHECK-LABEL: func.func @a_producer_writes_in_the_layout_of_its_ref
// CHECK-NEXT:  task.launch @{{.+}} %x -> %r
// CHECK-NEXT:  func.return
func.func @a_producer_writes_in_the_layout_of_its_ref(%x: !t, %r: !ge.ref<tensor<8x8xf32, #ge.layout<d1, d0>>>) {
  %y = ge.neg %x : !t
  ge.assign %r, %y : !t
  func.return
}
