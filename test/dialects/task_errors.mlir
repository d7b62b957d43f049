// RUN: transroad-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{task.copy: only a ref can be written}}
  task.copy %x -> %x
  func.return
}
// -----
func.func @f(%x: tensor<4xf32>, %r: !ge.ref<tensor<4xf16>>) {
  // expected-error @below {{task.copy: cannot copy float32[4] to float16[4]}}
  task.copy %x -> %r
  func.return
}
// -----
func.func @f(%r: !ge.ref<tensor<4xf32>>) {
  // expected-error @below {{unknown kernel 'missing'}}
  task.launch @missing -> %r
  func.return
}
// -----
func.func @f() {
  // expected-error @below {{task.record: streams are numbered from 0 to 63}}
  task.record 0 stream 64
  func.return
}
// -----
func.func @f() {
  task.record 0
  task.host "f" ->
  // expected-error @below {{event 0 is not recorded earlier in its segment}}
  task.wait 0 stream 1
  func.return
}
// -----
kernel.func @k() -> (%y: !kernel.buffer<i64, 4>) pointwise [d0 < 4] {
  %0 = kernel.index at [d0] : i64
  kernel.store %y, %0 at [d0]
}
func.func @f(%r: !ge.ref<tensor<4xi64>>) {
  // expected-error @below {{task.launch on stream 1 is not ordered after what comes before its segment}}
  task.launch @k -> %r stream 1
  func.return
}
// -----
kernel.func @k() -> (%y: !kernel.buffer<i64, 4>) pointwise [d0 < 4] {
  %0 = kernel.index at [d0] : i64
  kernel.store %y, %0 at [d0]
}
func.func @f(%r: !ge.ref<tensor<4xi64>>) {
  task.record 0
  task.wait 0 stream 1
  task.launch @k -> %r stream 1
  // expected-error @below {{func.return on stream 0 is not ordered after @k on stream 1}}
  func.return
}
// -----
kernel.func @k() -> (%y: !kernel.buffer<i64, 4>) pointwise [d0 < 4] {
  %0 = kernel.index at [d0] : i64
  kernel.store %y, %0 at [d0]
}
func.func @two_buffers_in_the_same_bytes() {
  task.arena [64]
  %a = task.alloc offset [0] : !ge.ref<tensor<4xi64>>
  %b = task.alloc offset [0] : !ge.ref<tensor<4xi64>>
  task.record 0
  task.wait 0 stream 1
  task.launch @k -> %a
  // expected-error @below {{task.launch on stream 1 is not ordered after @k on stream 0}}
  task.launch @k -> %b stream 1
  task.record 1 stream 1
  task.wait 1
  func.return
}
// -----
kernel.func @k(%x: !kernel.buffer<i64, 1>) -> (%y: !kernel.buffer<i64, 1>) pointwise [] {
  %0 = kernel.load %x at [0] : i64
  kernel.store %y, %0 at [0]
}
func.func @f(%x: tensor<i64>, %a: !ge.ref<tensor<i64>>, %b: !ge.ref<tensor<i64>>) {
  task.segment overlapped {
    task.launch @k %x -> %a
    // expected-error @below {{task.launch: @k may not overlap @k}}
    task.launch @k %a -> %b
  }
  func.return
}
// -----
kernel.func @k(%x: !kernel.buffer<i64, 1>) -> (%y: !kernel.buffer<i64, 1>) pointwise [] {
  %0 = kernel.load %x at [0] : i64
  %1 = kernel.check "index" %0 at [i0, 4] : i1
  kernel.store %y, %0 at [0]
}
func.func @f(%x: tensor<i64>, %a: !ge.ref<tensor<i64>>, %b: !ge.ref<tensor<i64>>) {
  task.status 2
  task.segment overlapped {
    task.launch @k %x -> %a status 0
    // expected-error @below {{task.launch: @k may not overlap @k}}
    task.launch @k %x -> %b status 1
  }
  func.return
}
// -----
kernel.func @k(%x: !kernel.buffer<i64, 1>) -> (%y: !kernel.buffer<i64, 1>) pointwise [] {
  %0 = kernel.load %x at [0] : i64
  %1 = kernel.check "index" %0 at [i0, 4] : i1
  kernel.store %y, %0 at [0]
}
func.func @f(%x: tensor<i64>, %a: !ge.ref<tensor<i64>>, %b: !ge.ref<tensor<i64>>) {
  task.segment overlapped {
    // expected-error @below {{it has a status word just if its kernel has checks}}
    task.launch @k %x -> %a
  }
  func.return
}
// -----
kernel.func @k(%x: !kernel.buffer<i64, 1>) -> (%y: !kernel.buffer<i64, 1>) pointwise [] {
  %0 = kernel.load %x at [0] : i64
  %1 = kernel.check "index" %0 at [i0, 4] : i1
  kernel.store %y, %0 at [0]
}
// expected-error @below {{each status word belongs to one launch}}
func.func @f(%x: tensor<i64>, %a: !ge.ref<tensor<i64>>, %b: !ge.ref<tensor<i64>>) {
  task.status 1
  task.segment overlapped {
    task.launch @k %x -> %a status 3
  }
  func.return
}
// -----
kernel.func @k(%x: !kernel.buffer<i64, 1>) -> (%y: !kernel.buffer<i64, 1>) pointwise [] {
  %0 = kernel.load %x at [0] : i64
  kernel.store %y, %0 at [0]
}
func.func @f(%x: tensor<i64>, %a: !ge.ref<tensor<i64>>, %b: !ge.ref<tensor<i64>>) {
  // expected-error @below {{it cannot hold task.copy}}
  task.segment overlapped {
    task.copy %x -> %a
  }
  func.return
}
// -----
ge.variable @w : tensor<4xi64>
kernel.func @k(%x: !kernel.buffer<i64, 4>) -> (%y: !kernel.buffer<i64, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [3 - d0] : i64
  kernel.store %y, %0 at [d0]
}
func.func @f() {
  %a = ge.ref @w : !ge.ref<tensor<4xi64>>
  %b = ge.ref @w : !ge.ref<tensor<4xi64>>
  // expected-error @below {{task.launch: it writes what it reads, but its kernel is not in_place}}
  task.launch @k %a -> %b
  func.return
}
// -----
func.func @f() {
  task.arena [64]
  // expected-error @below {{task.alloc: it ends at byte 96, but the arena has 64}}
  %a = task.alloc offset [64] : !ge.ref<tensor<4xi64>>
  func.return
}
// -----
ge.symbol "n" typical 16
func.func @f() {
  task.arena [4*n]
  // expected-error @below {{task.alloc: it ends at byte 128, but the arena has 64}}
  %a = task.alloc offset [0] : !ge.ref<tensor<?xi64, #ge.sizes<n>>>
  func.return
}
// -----
func.func @f() {
  task.arena [64]
  // expected-error @below {{task.alloc: an offset cannot be negative}}
  %a = task.alloc offset [-64] : !ge.ref<tensor<4xi64>>
  func.return
}
// -----
ge.variable @w : tensor<4xi64>
func.func @f() {
  %r = ge.ref @w : !ge.ref<tensor<4xi64>>
  task.fence
  // expected-error @below {{task.dealloc: it frees only a task.alloc that has no offset}}
  task.dealloc %r
  func.return
}
// -----
func.func @f(%x: tensor<4xf32>) -> !ge.ref<tensor<4xf32>> {
  %sum = task.alloc : !ge.ref<tensor<4xf32>>
  // expected-error @below {{task.all_reduce: a task.fence must come before any use of overlapped sums}}
  task.all_reduce "world" %x -> %sum overlapped
  func.return %sum : !ge.ref<tensor<4xf32>>
}
