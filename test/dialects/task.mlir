// RUN: %roundtrip

builtin.module {
  ge.symbol "n" typical 8

  kernel.func @fill() -> (%y: !kernel.buffer<i64, s0>) pointwise [d0 < s0] sizes [s0 = 8] {
    %0 = kernel.index at [d0] : i64
    kernel.store %y, %0 at [d0]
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
    task.fence
    task.copy %1 -> %out
    func.return
  }
}
