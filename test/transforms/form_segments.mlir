// RUN: transroad-opt %s -p 'form-segments{overlap=8}' | filecheck %s
// RUN: transroad-opt %s -p form-segments | filecheck %s --check-prefix=STREAMS

!t = tensor<4xi64>
!r = !ge.ref<!t>

kernel.func @move(%x: !kernel.buffer<i64, 4>) -> (%y: !kernel.buffer<i64, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : i64
  kernel.store %y, %0 at [d0]
}
kernel.func @check(%x: !kernel.buffer<i64, 4>) -> (%y: !kernel.buffer<i64, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : i64
  %1 = kernel.check "index" %0 at [i0, 4] : i1
  kernel.store %y, %0 at [d0]
}

// CHECK-LABEL:   @only_a_dependence_needs_a_barrier
// CHECK-NEXT:    task.segment overlapped {
// CHECK-NEXT:      task.launch @move %x -> %a
// CHECK-NEXT:      task.launch @move %x -> %b
// CHECK-NEXT:      task.barrier
// CHECK-NEXT:      task.launch @move %a -> %c
// CHECK-NEXT:    }
// STREAMS-LABEL: @only_a_dependence_needs_a_barrier
// STREAMS-NEXT:  task.segment {
// STREAMS-NOT:   task.barrier
func.func @only_a_dependence_needs_a_barrier(%x: !t, %a: !r, %b: !r, %c: !r) {
  task.launch @move %x -> %a
  task.launch @move %x -> %b
  task.launch @move %a -> %c
  func.return
}

// CHECK-LABEL: @so_do_shared_bytes_of_the_arena
// CHECK:       task.launch
// CHECK-NEXT:  task.barrier
func.func @so_do_shared_bytes_of_the_arena(%x: !t) {
  task.arena [64]
  %a = task.alloc offset [0] : !r
  task.launch @move %x -> %a
  %b = task.alloc offset [0] : !r
  task.launch @move %x -> %b
  func.return
}

// CHECK-LABEL: @nothing_overlaps_what_follows_a_check
// CHECK-NEXT:  task.status 1
// CHECK-NEXT:  task.segment overlapped {
// CHECK-NEXT:    task.launch @check %x -> %a status 0
// CHECK-NEXT:    task.barrier
func.func @nothing_overlaps_what_follows_a_check(%x: !t, %a: !r, %b: !r) {
  task.launch @check %x -> %a
  task.launch @move %x -> %b
  func.return
}

// CHECK-LABEL: @python_ends_a_segment_and_frees_what_is_dead
// CHECK:       task.host "first" -> %a
// CHECK-NEXT:  task.segment
// CHECK:       task.host "second" -> %b
// CHECK-NEXT:  task.dealloc %a
// CHECK-NEXT:  func.return %b
func.func @python_ends_a_segment_and_frees_what_is_dead(%out: !r) -> !r {
  %a = task.alloc : !r
  %b = task.alloc : !r
  task.host "first" -> %a
  task.launch @move %a -> %out
  task.host "second" -> %b
  func.return %b : !r
}
