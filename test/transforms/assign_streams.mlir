// RUN: transroad-opt %s -p 'assign-streams{streams=3}' | filecheck %s
// RUN: not transroad-opt %s -p assign-streams,assign-streams 2>&1 | filecheck %s --check-prefix=TWICE

// TWICE: streams or memory are planned already

!t = !ge.ref<tensor<4xf32>>

kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : f32
  kernel.store %y, %0 at [d0]
}

// CHECK-LABEL: @a_chain_needs_one_stream
func.func @a_chain_needs_one_stream(%a: !t, %b: !t) {
  task.launch @k %a -> %b  // CHECK-NEXT: task.launch @k %a -> %b{{$}}
  task.launch @k %b -> %a  // CHECK-NEXT: task.launch @k %b -> %a{{$}}
  task.launch @k %a -> %b  // CHECK-NEXT: task.launch @k %a -> %b{{$}}
  task.launch @k %b -> %a  // CHECK-NEXT: task.launch @k %b -> %a{{$}}
  func.return              // CHECK-NEXT: return
}

// CHECK-LABEL: @one_wait_serves_all_that_follows
func.func @one_wait_serves_all_that_follows(%x: !t, %a: !t, %b: !t, %c: !t) {
                           // CHECK-NEXT: task.record 0{{$}}
  task.launch @k %x -> %a  // CHECK-NEXT: task.launch @k %x -> %a{{$}}
                           // CHECK-NEXT: task.record 1{{$}}
                           // CHECK-NEXT: task.wait 0 stream 1
  task.launch @k %x -> %b  // CHECK-NEXT: task.launch @k %x -> %b stream 1
                           // CHECK-NEXT: task.wait 1 stream 1
  task.launch @k %b -> %x  // CHECK-NEXT: task.launch @k %b -> %x stream 1
  task.launch @k %x -> %a  // CHECK-NEXT: task.launch @k %x -> %a stream 1
                           // CHECK-NEXT: task.record 2 stream 1
                           // CHECK-NEXT: task.wait 2{{$}}
  func.return              // CHECK-NEXT: return
}

// CHECK-LABEL: @labels_share_when_streams_run_out
func.func @labels_share_when_streams_run_out(%a: !t, %b: !t) {
  task.launch @k %a -> %b {ge.stream = "cpu"}  // CHECK: -> %b {ge
  task.launch @k %b -> %a {ge.stream = "npu"}  // CHECK: -> %a stream 1
  task.launch @k %a -> %b {ge.stream = "udf"}  // CHECK: -> %b stream 2
  task.launch @k %b -> %a {ge.stream = "too"}  // CHECK: -> %a {ge
  func.return
}

// CHECK-LABEL: @a_label_is_a_stream
func.func @a_label_is_a_stream(%a: !t, %b: !t) {
  task.launch @k %a -> %b {ge.stream = "A"}  // CHECK: -> %b {ge
  task.launch @k %b -> %a {ge.stream = "B"}  // CHECK: -> %a stream 1
  task.launch @k %a -> %b {ge.stream = "A"}  // CHECK: -> %b {ge
  task.launch @k %b -> %a {ge.stream = "B"}  // CHECK: -> %a stream 1
  task.launch @k %a -> %b {ge.stream = "B"}  // CHECK-NEXT: -> %b stream 1
  func.return
}

// CHECK-LABEL: @a_labelled_stream_is_not_inherited
func.func @a_labelled_stream_is_not_inherited(%a: !t, %b: !t) {
  task.launch @k %a -> %b {ge.stream = "A"}  // CHECK-NEXT: -> %b {ge
  task.launch @k %b -> %a {ge.stream = "A"}  // CHECK-NEXT: -> %a {ge
  task.launch @k %a -> %b                    // CHECK: -> %b stream 1
  task.launch @k %b -> %a                    // CHECK-NEXT: -> %a stream 1
  func.return
}

// CHECK-LABEL: @another_engine_runs_between_segments
func.func @another_engine_runs_between_segments(%x: !t, %a: !t, %b: !t) {
  task.launch @k %x -> %a
  task.launch @k %x -> %b  // CHECK: -> %b stream 1
                           // CHECK-NEXT: task.record 1 stream 1
                           // CHECK-NEXT: task.wait 1{{$}}
  task.host "part" %a ->   // CHECK-NEXT: task.host
                           // CHECK-NEXT: task.record 2{{$}}
  task.launch @k %x -> %a  // CHECK-NEXT: -> %a{{$}}
                           // CHECK-NEXT: task.wait 2 stream 1
  task.launch @k %x -> %b  // CHECK-NEXT: -> %b stream 1
  func.return
}
