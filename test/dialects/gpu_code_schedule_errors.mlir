// RUN: transroad-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{tiled_matmul: a dot of 8 bits takes at least 32 terms}}
kernel.func @k(%x: !kernel.buffer<i8, 256>) -> (%y: !kernel.buffer<i32, 256>) contraction [m < 16, n < 16, k < 16] schedule [tiled_matmul<warps = 4, stages = 2, m = 16, n = 16, k = 16>] {
  %0 = kernel.load %x at [16*m + k] : i8
  %1 = kernel.load %x at [16*n + k] : i8
  %2 = kernel.contract %0, %1 : (i8, i8) -> i32
  kernel.store %y, %2 at [16*m + n]
}
// -----
// expected-error @below {{quantized_matmul: a dot of 8 bits takes at least 32 terms}}
kernel.func @k(%x: !kernel.buffer<f32, 1024>, %codes: !kernel.buffer<i8, 4096>, %scales: !kernel.buffer<f32, 128>) -> (%y: !kernel.buffer<f32, 1024>) contraction [m < 16, n < 64, k < 64] schedule [quantized_matmul<warps = 4, stages = 2, m = 16, n = 16, k = 32, kc = 16>] {
  %0 = kernel.load %x at [64*m + k] : f32
  %1 = kernel.load %codes at [64*n + k] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 32)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}
// -----
// expected-error @below {{quantized_matmul: it takes float32, and a decode that rounds activations}}
kernel.func @k(%x: !kernel.buffer<f32, 1024>, %codes: !kernel.buffer<i8, 4096>, %scales: !kernel.buffer<f32, 128>) -> (%y: !kernel.buffer<f32, 1024>) contraction [m < 16, n < 64, k < 64] schedule [quantized_matmul<warps = 4, stages = 2, m = 16, n = 16, k = 32, kc = 32>] {
  %0 = kernel.load %x at [64*m + k] : f32
  %1 = kernel.load %codes at [64*n + k] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 32)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}
// -----
// expected-error @below {{decoding_matmul: kc is at most k}}
kernel.func @k(%x: !kernel.buffer<f32, 1024>, %codes: !kernel.buffer<i8, 4096>, %scales: !kernel.buffer<f32, 128>) -> (%y: !kernel.buffer<f32, 1024>) contraction [m < 16, n < 64, k < 64] schedule [decoding_matmul<warps = 4, stages = 2, m = 16, n = 16, k = 16, kc = 32>] {
  %0 = kernel.load %x at [64*m + k] : f32
  %1 = kernel.load %codes at [64*n + k] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 32)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}
// -----
// expected-error @below {{decoding_matmul: the right operand must be decoded from plain loads, 64 terms to a scale}}
kernel.func @k(%x: !kernel.buffer<f32, 1024>, %codes: !kernel.buffer<i8, 4096>, %scales: !kernel.buffer<f32, 128>) -> (%y: !kernel.buffer<f32, 1024>) contraction [m < 16, n < 64, k < 64] schedule [decoding_matmul<warps = 4, stages = 2, m = 16, n = 16, k = 64, kc = 64>] {
  %0 = kernel.load %x at [64*m + k] : f32
  %1 = kernel.load %codes at [64*n + k] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 32)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}
// -----
// expected-error @below {{decoding_matmul: with codes, k is at least 32}}
kernel.func @k(%x: !kernel.buffer<f32, 1024>, %codes: !kernel.buffer<i8, 4096>, %scales: !kernel.buffer<f32, 128>) -> (%y: !kernel.buffer<f32, 1024>) contraction [m < 16, n < 64, k < 64] schedule [decoding_matmul<warps = 4, stages = 2, m = 16, n = 16, k = 16, kc = 16>] {
  %0 = kernel.load %x at [64*m + k] : f32
  %1 = kernel.load %codes at [64*n + k] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 32)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}
// -----
// expected-error @below {{tiled_decoding_gemv: the sides of this tile are at least 8}}
kernel.func @k(%x: !kernel.buffer<f32, 1024>, %codes: !kernel.buffer<i8, 4096>, %scales: !kernel.buffer<f32, 128>) -> (%y: !kernel.buffer<f32, 1024>) contraction [m < 16, n < 64, k < 64] schedule [tiled_decoding_gemv<warps = 1, n = 4, k = 4, kc = 32>] {
  %0 = kernel.load %x at [64*m + k] : f32
  %1 = kernel.load %codes at [64*n + k] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 32)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}
// -----
// expected-error @below {{tiled_gemv: it takes floats}}
kernel.func @k(%x: !kernel.buffer<i8, 256>) -> (%y: !kernel.buffer<i32, 256>) contraction [m < 16, n < 16, k < 16] schedule [tiled_gemv<warps = 4, n = 4, k = 16>] {
  %0 = kernel.load %x at [16*m + k] : i8
  %1 = kernel.load %x at [16*n + k] : i8
  %2 = kernel.contract %0, %1 : (i8, i8) -> i32
  kernel.store %y, %2 at [16*m + n]
}
// -----
// expected-error @below {{tiled_reduction: only a fixed loop of at most 32 steps is unrolled}}
kernel.func @k(%x: !kernel.buffer<f32, 33>) -> (%y: !kernel.buffer<f32, 1>) reduction [r0 < 33] schedule [tiled_reduction<warps = 1, order = [], rows = 1, columns = 1, unrolled>] {
  %0 = kernel.load %x at [r0] : f32
  %1 = kernel.reduce "sum" %0 : f32
  kernel.store %y, %1 at [0]
}
