// RUN: transroad-opt %s --split-input-file --verify-diagnostics

// expected-error @below {{Expected `pointwise`, `reduction`, `contraction`, `attention`, or `attention_gradient`}}
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) scan [d0 < 4] {
}
// -----
// expected-error @below {{a pointwise kernel cannot have the axes r0}}
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [r0 < 4] {
}
// -----
// expected-error @below {{extents may use only sizes}}
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < n] {
}
// -----
// expected-error @below {{0 kernel.reduce in a reduction}}
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) reduction [r0 < 4] {
}
// -----
// expected-error @below {{kernel.load mentions d1, which is no axis, size or index}}
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d1] : f32
}
// -----
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  // expected-error @below {{kernel.load: the buffer holds f32}}
  %0 = kernel.load %x at [d0] : f16
}
// -----
// expected-error @below {{only outputs can be stored to}}
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : f32
  kernel.store %x, %0 at [d0]
}
// -----
// expected-error @below {{an output is read}}
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %y at [d0] : f32
}
// -----
// expected-error @below {{a store needs one offset for each of its values}}
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
  %0 = kernel.load %x at [d0] : f32
  kernel.store %y, %0 at [0]
}
// -----
// expected-error @below {{an operand of kernel.contract may vary only along kn}}
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) contraction [m < 2, n < 2, k < 2] {
  %0 = kernel.load %x at [2*m + k] : f32
  %1 = kernel.contract %0, %0 : f32
}
// -----
func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{unknown kernel 'missing'}}
  %0 = kernel.call @missing %x : tensor<4xf32>
  func.return
}
// -----
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
}
func.func @f(%x: tensor<4xf32>) {
  // expected-error @below {{@k takes 1 inputs, 1 outputs and 0 sizes}}
  %0 = kernel.call @k %x, %x : tensor<4xf32>
  func.return
}
// -----
kernel.func @k(%x: !kernel.buffer<f32, 4>) -> (%y: !kernel.buffer<f32, 4>) pointwise [d0 < 4] {
}
func.func @f(%x: tensor<5xf32>) {
  // expected-error @below {{@k takes !kernel.buffer<f32, 4>, not !kernel.buffer<f32, 5>}}
  %0 = kernel.call @k %x : tensor<5xf32>
  func.return
}
// -----
// expected-error @below {{the right operand is not loaded as panels of 16}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512, panels [16]>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{packed_gemm: the right operand is not in panels of 16; add pack_rhs}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [packed_gemm<lanes = 8, mr = 6, nr = 16, kc = 16, cache_bytes = 4096, lhs = row_major>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{packed_gemm: the left operand has lhs_stride = 1, and no lhs_run}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [packed_gemm<lanes = 8, mr = 6, nr = 16, kc = 16, cache_bytes = 4096, lhs = in_place, lhs_stride = 2, pack_rhs>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{it needs a schedule that takes every shape it can have}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [gemv<lanes = 8, unroll = 8>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{tiled_matmul: warps and the sides of a tile are powers of two}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [tiled_matmul<warps = 4, stages = 2, m = 24, n = 16, k = 16>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{tiled_loop: it is for a pointwise kernel}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [tiled_loop<warps = 1, block = 32>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{the field unroll is missing}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [gemv<lanes = 8>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{dot_product: mr must divide 36}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [dot_product<lanes = 4, mr = 5>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
kernel.func @k(%x: !kernel.buffer<f32, 2>) -> (%y: !kernel.buffer<f32, 2>) attention_gradient [m < 2, n < 1, k < 1, j < 2] {
  %0 = kernel.load %x at [m] : f32
  %1 = kernel.load %x at [j] : f32
  // expected-error @below {{expected 7 operands, and any bias}}
  %2 = kernel.attend_gradient "key" %0, %1, %1, %1 scale 0.5 : f32
  kernel.store %y, %2 at [m]
}
// -----
// expected-error @below {{just a "query" or a "key" has the axis v}}
kernel.func @k(%x: !kernel.buffer<f32, 2>) -> (%y: !kernel.buffer<f32, 2>) attention_gradient [m < 2, n < 1, k < 1, j < 2] {
  %0 = kernel.load %x at [m] : f32
  %1 = kernel.load %x at [j] : f32
  %2 = kernel.attend_gradient "key" %0, %1, %1, %1, %0, %1, %1 scale 0.5 : f32
  kernel.store %y, %2 at [m]
}
// -----
// expected-error @below {{an operand of kernel.attend_gradient may vary only along jn}}
kernel.func @k(%x: !kernel.buffer<f32, 2>) -> (%y: !kernel.buffer<f32, 2>) attention_gradient [m < 2, n < 1, k < 1, j < 2] {
  %0 = kernel.load %x at [m] : f32
  %1 = kernel.load %x at [j] : f32
  %2 = kernel.attend_gradient "value" %0, %1, %0, %1 scale 0.5 : f32
  kernel.store %y, %2 at [m]
}
// -----
// expected-error @below {{decode_attention: mr must be at least 2}}
kernel.func @k(%x: !kernel.buffer<f32, 2>) -> (%y: !kernel.buffer<f32, 2>) attention [m < 2, n < 1, k < 1, j < 2] schedule [decode_attention<lanes = 8, mr = 1, key_nr = 8, value_nr = 8, dot_mr = 6>] {
  %0 = kernel.load %x at [m] : f32
  %1 = kernel.load %x at [j] : f32
  %2 = kernel.attend %0, %1, %1 scale 0.5 : f32
  kernel.store %y, %2 at [m]
}
// -----
// expected-error @below {{packed_gemm: the left operand has lhs_stride = 8, and no lhs_run}}
// expected-error @below {{kernel.func: A kernel: a scalar body}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [packed_gemm<lanes = 8, mr = 6, nr = 16, kc = 16, cache_bytes = 4096, lhs = in_place, pack_rhs>] {
  %0 = kernel.load %x at [8*k + m] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{packed_gemm: kc must be a multiple of lhs_run}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [packed_gemm<lanes = 8, mr = 6, nr = 16, kc = 12, cache_bytes = 4096, lhs = in_place, lhs_stride = 1, lhs_run = 8, pack_rhs>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{packed_gemm: lhs = row_major packs the left operand; remove lhs_stride and lhs_run}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [packed_gemm<lanes = 8, mr = 6, nr = 16, kc = 16, cache_bytes = 4096, lhs = row_major, lhs_stride = 1, pack_rhs>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{packed_gemm: kc must be from 1 to 2147483647}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [packed_gemm<lanes = 8, mr = 6, nr = 16, kc = 4294967296, cache_bytes = 4096, lhs = row_major, pack_rhs>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{packed_gemm: prefetch_tiles must be positive, or left out}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [packed_gemm<lanes = 8, mr = 6, nr = 16, kc = 16, cache_bytes = 4096, lhs = row_major, prefetch_tiles = 0, pack_rhs>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
// -----
// expected-error @below {{the field mr is given twice}}
kernel.func @k(%x: !kernel.buffer<f32, 64>, %w: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 512>) contraction [m < 8, n < 64, k < 8] schedule [dot_product<lanes = 4, mr = 6, mr = 2>] {
  %0 = kernel.load %x at [8*m + k] : f32
  %1 = kernel.load %w at [64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [64*m + n]
}
