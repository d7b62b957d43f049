// RUN: transroad-opt %s -t triton | filecheck %s

// CHECK-LABEL: def the_schedule_gives_the_tile(
// CHECK:       # grid=(16,), num_warps=4, num_stages=3
// CHECK-NEXT:  BLOCK_M: tl.constexpr = 64
// CHECK-NEXT:  BLOCK_N: tl.constexpr = 64
// CHECK-NEXT:  BLOCK_K: tl.constexpr = 32
// CHECK:       grouped_tile(pid, 4, 4, 2)
// CHECK:       for k_start in range(0, 256, BLOCK_K):
// CHECK:         product = tl.dot(x, w, product)
kernel.func @the_schedule_gives_the_tile(%x: !kernel.buffer<bf16, 65536>, %w: !kernel.buffer<bf16, 65536>) -> (%y: !kernel.buffer<f32, 65536>) contraction [m < 256, n < 256, k < 256] schedule [tiled_matmul<warps = 4, stages = 3, m = 64, n = 64, k = 32, group_m = 2>] {
  %0 = kernel.load %x at [256*m + k] : bf16
  %1 = kernel.load %w at [256*k + n] : bf16
  %2 = kernel.contract %0, %1 : (bf16, bf16) -> f32
  kernel.store %y, %2 at [256*m + n]
}

// CHECK-LABEL: def float32_takes_three_tf32_products(
// CHECK:       tl.dot(x, w, product, input_precision="tf32x3")
kernel.func @float32_takes_three_tf32_products(%x: !kernel.buffer<f32, 256>, %w: !kernel.buffer<f32, 256>) -> (%y: !kernel.buffer<f32, 256>) contraction [m < 16, n < 16, k < 16] {
  %0 = kernel.load %x at [16*m + k] : f32
  %1 = kernel.load %w at [16*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [16*m + n]
}
