// RUN: %roundtrip

builtin.module {
  ge.symbol "n" typical 8
  ge.symbol "found" least 0 typical 4

  kernel.func @fill() -> (%y: !kernel.buffer<i64, s0>) pointwise [d0 < s0] sizes [s0 = 8] {
    %0 = kernel.index at [d0] : i64
    kernel.store %y, %0 at [d0]
  }

  kernel.func @check(%x: !kernel.buffer<i64, 1>) -> () pointwise [] {
    %0 = kernel.load %x at [0] : i64
    %1 = kernel.check "index" %0 at [i0, 4] : i1
  }

  func.func @segments(%x: tensor<i64>, %out: !ge.ref<tensor<?xi64, #ge.sizes<n>>>) {
    task.status 1
    task.segment overlapped {
      task.launch @check %x status 0
      task.barrier
      task.launch @fill -> %out sizes [n]
    }
    func.return
  }

  func.func @control(%c: tensor<i1>, %count: tensor<i64>, %goes_on: !ge.ref<tensor<i1>>) {
    task.if @body %c -> %goes_on otherwise @body outputs 1
    task.while @body -> %goes_on
    task.bind "found" %count
    task.call @body -> %goes_on
    func.return
  }

  func.func private @body(%goes_on: !ge.ref<tensor<i1>>) {
    func.return
  }

  func.func @tasks(%out: !ge.ref<tensor<?xi64, #ge.sizes<n>>>) {
    task.arena [64*((n + 7) floordiv 8)]
    %0 = task.alloc offset [0] : !ge.ref<tensor<?xi64, #ge.sizes<n>>>
    %1 = task.alloc : !ge.ref<tensor<?xi64, #ge.sizes<n>>>
    task.record 0
    task.wait 0 stream 1
    task.launch @fill -> %0 sizes [n] stream 1
    task.record 1 stream 1
    task.wait 1
    task.host "dump" %0 sizes [n]
    task.library "aten.clone.default" %0 -> %1 arguments "{\22args\22: [{\22tensor\22: 0}]}"
    %2 = task.alloc : !ge.ref<tensor<?xi64, #ge.sizes<n>>>
    task.all_reduce "world" %1 -> %2
    task.dealloc %2
    task.fence
    task.copy %1 -> %out
    func.return
  }
}
