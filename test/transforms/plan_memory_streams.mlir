// RUN: transroad-opt %s -p assign-streams,plan-memory | filecheck %s

!t = !ge.ref<tensor<4xf32>>

kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : f32
  kernel.store %y, %0 at [d0]
}

// In program order %a is dead before %b is written, but their streams run side by side.
// CHECK-LABEL: @only_events_free_bytes_for_another_stream
func.func @only_events_free_bytes_for_another_stream(%x: !t, %y: !t, %z: !t) {
                        // CHECK-NEXT: task.arena [128]
  %a = task.alloc : !t  // CHECK: %a = task.alloc offset [0]
  %b = task.alloc : !t  // CHECK-NEXT: %b = task.alloc offset [64]
  %c = task.alloc : !t  // CHECK-NEXT: %c = task.alloc offset [0]
  task.launch @k %x -> %a
  task.launch @k %a -> %y
  task.launch @k %x -> %b
  task.launch @k %b -> %z
  task.launch @k %y -> %c {ge.stream = "late"}  // CHECK: -> %c stream 2
  func.return
}
