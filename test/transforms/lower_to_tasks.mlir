// RUN: transroad-opt %s -p fuse,lower-to-tasks | filecheck %s
// RUN: not transroad-opt %s -p lower-to-tasks 2>&1 | filecheck %s --check-prefix=UNFUSED

// UNFUSED:      lower_to_tasks.mlir:{{\d+}}:3: ge.neg is not in a kernel
// UNFUSED-NEXT: hint: run the fuse pass first

!t = tensor<4xf32>

// CHECK-LABEL: func.func @reads_and_assigns_are_copies
func.func @reads_and_assigns_are_copies(%r: !ge.ref<!t>) {
  %old = ge.read %r : !t   // CHECK-NEXT: %old = task.alloc
                           // CHECK-NEXT: task.copy %r -> %old
  %new = ge.neg %old : !t  // CHECK-NEXT: %new = task.alloc
                           // CHECK-NEXT: task.launch @{{.+}} %old -> %new
  ge.assign %r, %new : !t  // CHECK-NEXT: task.copy %new -> %r
  func.return
}

// CHECK-LABEL: func.func @each_result_is_memory_of_its_own
func.func @each_result_is_memory_of_its_own(%x: !t) -> (!t, !t, !t) {
  %y = ge.abs %x : !t
  // CHECK: task.copy %x -> %[[X:.+]]
  // CHECK: task.copy %y -> %[[Y:.+]]
  // CHECK: return %[[X]], %y, %[[Y]]
  func.return %x, %y, %y : !t, !t, !t
}
