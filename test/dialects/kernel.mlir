// RUN: %roundtrip

builtin.module {
  ge.symbol "n" typical 8

  kernel.func @pointwise(%x: !kernel.buffer<f32, s0>, %ids: !kernel.buffer<i64, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] sizes [s0 = 8] {
    %0 = kernel.within at [d0 - 1, 2] : i1
    %1 = kernel.load %ids, %0 at [d0] : i64
    %2 = kernel.check "index" %1, %0 at [i0, s0] : i1
    %3 = kernel.index %1 at [2*i0 + d0 floordiv 2] : i64
    %4 = kernel.load %x, %1, %2 at [i0] : f32
    %5 = kernel.fmod %4, %4 : f32
    kernel.store %y, %5 at [d0]
  }

  kernel.func @decode(%codes: !kernel.buffer<i8, 2>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
    %0 = kernel.load %codes at [d0 floordiv 2] : i8
    %1 = arith.constant 8.000000e+00 : f32
    %2 = kernel.index at [d0 - 2*(d0 floordiv 2)] : i64
    %3 = kernel.decode %0, %1, %1, %2 format "uint4" rounds_activations : (i8, f32, f32, i64) -> f32
    kernel.store %y, %3 at [d0]
  }

  kernel.func @constants() -> () pointwise [] {
    %infinity = arith.constant 0x7f800000 : f32
    %minus_infinity = arith.constant 0xff800000 : f32
    %nan = arith.constant 0x7fc00000 : f32
    %minus_zero = arith.constant -0.000000e+00 : f32
    %wide = arith.constant 0xfff0000000000000 : f64
  }

  kernel.func @reduction(%x: !kernel.buffer<i32, 6>) -> (%y: !kernel.buffer<i32, 2>) reduction [d0 < 2, r0 < 3] schedule [tiled_reduction<warps = 1, order = [d0], rows = 2, columns = 4>] {
    %0 = kernel.load %x at [3*d0 + r0] : i32
    %1 = kernel.reduce "max" %0 : i32
    kernel.store %y, %1 at [d0]
  }

  kernel.func @contraction(%x: !kernel.buffer<bf16, 4>) -> (%y: !kernel.buffer<f32, 4>) contraction [m < 2, n < 2, k < 2] schedule [gemv<lanes = 8, unroll = 2>, packed_gemm<lanes = 8, mr = 2, nr = 8, kc = 16, cache_bytes = 4096, lhs = row_major, pack_rhs>] {
    %0 = kernel.load %x at [2*m + k] : bf16
    %1 = kernel.load %x at [2*k + n] : bf16
    %2 = kernel.contract %0, %1 tf32 : (bf16, bf16) -> f32
    kernel.store %y, %2 at [2*m + n]
  }

  kernel.func @attention(%x: !kernel.buffer<f32, 2>) -> (%y: !kernel.buffer<f32, 2>) attention [m < 2, n < 1, k < 1, j < 2] {
    %0 = kernel.load %x at [m] : f32
    %1 = kernel.load %x at [j] : f32
    %2, %3 = kernel.attend %0, %1, %1, %1 scale 0.5 causal : (f32, f32, f32, f32) -> (f32, f32)
    kernel.store %y, %3 at [m]
  }

  kernel.func @attention_gradient(%x: !kernel.buffer<f32, 2>) -> (%y: !kernel.buffer<f32, 2>) attention_gradient [m < 2, n < 1, k < 1, j < 2, v < 1] {
    %0 = kernel.load %x at [m] : f32
    %1 = kernel.load %x at [j] : f32
    %2 = kernel.attend_gradient "key" %0, %1, %1, %1, %0, %1, %1 scale 0.5 causal : f32
    kernel.store %y, %2 at [m]
  }

  func.func @call(%x: tensor<?x2xf32, #ge.sizes<n>>, %ids: tensor<4xi64>) {
    %0 = kernel.call @pointwise %x, %ids sizes [2*n] : (tensor<?x2xf32, #ge.sizes<n>>, tensor<4xi64>) -> tensor<4xf32>
    func.return
  }
}
