// RUN: transroad-opt %s -p fuse,lower-to-tasks,resolve-aliases | filecheck %s

!t = tensor<4x4xf32>
ge.variable @w : !t

// CHECK-LABEL: func.func @an_elementwise_update_is_in_place
func.func @an_elementwise_update_is_in_place(%x: !t) {
  %w = ge.ref @w : !ge.ref<!t>  // CHECK-NEXT: ge.ref
  %old = ge.read %w : !t
  %new = ge.add %old, %x : !t   // CHECK-NEXT: task.launch @{{.+}} %w, %x -> %w
  ge.assign %w, %new : !t
  func.return                   // CHECK-NEXT: return
}

// CHECK-LABEL: func.func @a_transpose_is_not
func.func @a_transpose_is_not(%r: !ge.ref<!t>) {
  %old = ge.read %r : !t
  %new = ge.transpose %old axes [1, 0] : !t  // CHECK: task.launch @{{.+}} %r -> %new
  ge.assign %r, %new : !t                    // CHECK-NEXT: task.copy %new -> %r
  func.return
}

// CHECK-LABEL: func.func @a_read_that_outlives_an_assign_is_copied
func.func @a_read_that_outlives_an_assign_is_copied(%x: !t) -> !t {
  %w = ge.ref @w : !ge.ref<!t>
  %old = ge.read %w : !t  // CHECK: task.copy %w -> %old
  ge.assign %w, %x : !t   // CHECK: task.copy %x -> %w
  %y = ge.neg %old : !t   // CHECK: task.launch @{{.+}} %old -> %y
  func.return %y : !t
}

// CHECK-LABEL: func.func @old_contents_that_are_still_needed_are_not_overwritten
func.func @old_contents_that_are_still_needed_are_not_overwritten(%x: !t) -> !t {
  %w = ge.ref @w : !ge.ref<!t>
  %new = ge.exp %x : !t    // CHECK: task.launch @{{.+}} %x -> %new
  %old = ge.read %w : !t   // CHECK: task.copy %w -> %old
  ge.assign %w, %new : !t  // CHECK: task.copy %new -> %w
  func.return %old : !t
}

// The runtime copies an argument that overlaps a mutated one.
// CHECK-LABEL: func.func @a_mutated_argument_is_memory_of_its_own
func.func @a_mutated_argument_is_memory_of_its_own(%r: !ge.ref<!t>, %x: !t) {
  %new = ge.neg %x : !t  // CHECK-NEXT: task.launch @{{.+}} %x -> %r
  ge.assign %r, %new : !t
  func.return            // CHECK-NEXT: return
}

// CHECK-LABEL: func.func @a_result_never_is_a_variable
func.func @a_result_never_is_a_variable(%x: !t) -> !t {
  %w = ge.ref @w : !ge.ref<!t>
  %new = ge.neg %x : !t
  ge.assign %w, %new : !t  // CHECK: task.copy %new -> %w
  func.return %new : !t    // CHECK-NEXT: return %new
}
