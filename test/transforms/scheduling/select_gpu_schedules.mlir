// RUN: transroad-opt %s -p select-gpu-schedules | filecheck %s
// RUN: transroad-opt %s -p 'select-gpu-schedules{capability=80}' | filecheck %s --check-prefix OLDER

// OLDER-NOT: descriptors

// CHECK-LABEL: @a_large_product_gets_the_largest_tile
// CHECK-SAME:  schedule [tiled_matmul<warps = 8, stages = 3, m = 128, n = 256, k = 64, group_m = 8, programs = 132, descriptors>]
kernel.func @a_large_product_gets_the_largest_tile(%x: !kernel.buffer<bf16, 16777216>) -> (%y: !kernel.buffer<f32, 16777216>) contraction [m < 4096, n < 4096, k < 4096] {
  %0 = kernel.load %x at [4096*m + k] : bf16
  %1 = kernel.load %x at [4096*n + k] : bf16
  %2 = kernel.contract %0, %1 : (bf16, bf16) -> f32
  kernel.store %y, %2 at [4096*m + n]
}

// CHECK-LABEL: @one_row_by_columns_gets_narrow_programs
// CHECK-SAME:  schedule [tiled_matmul<warps = 2, stages = 5, m = 16, n = 16, k = 128>]
kernel.func @one_row_by_columns_gets_narrow_programs(%x: !kernel.buffer<bf16, 16777216>) -> (%y: !kernel.buffer<f32, 4096>) contraction [m < 1, n < 4096, k < 4096] {
  %0 = kernel.load %x at [k] : bf16
  %1 = kernel.load %x at [4096*k + n] : bf16
  %2 = kernel.contract %0, %1 : (bf16, bf16) -> f32
  kernel.store %y, %2 at [n]
}

// CHECK-LABEL: @one_row_by_rows_is_a_gemv
// CHECK-SAME:  schedule [tiled_gemv<warps = 4, n = 4, k = 2048>]
kernel.func @one_row_by_rows_is_a_gemv(%x: !kernel.buffer<bf16, 16777216>) -> (%y: !kernel.buffer<f32, 4096>) contraction [m < 1, n < 4096, k < 4096] {
  %0 = kernel.load %x at [k] : bf16
  %1 = kernel.load %x at [4096*n + k] : bf16
  %2 = kernel.contract %0, %1 : (bf16, bf16) -> f32
  kernel.store %y, %2 at [n]
}

// CHECK-LABEL: @a_scatter_also_gets_a_deterministic_schedule
// CHECK-SAME:  schedule [serial_scatter<warps = 1, parallel = [d1]>, tiled_loop<warps = 1, block = 256>]
kernel.func @a_scatter_also_gets_a_deterministic_schedule(%ids: !kernel.buffer<i64, 8>, %x: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 256>) pointwise [d0 < 8, d1 < 64] {
  %0 = kernel.load %ids at [d0] : i64
  %1 = kernel.check "index" %0 at [i0, 4] : i1
  %2 = kernel.load %x at [64*d0 + d1] : f32
  kernel.store %y, %2, %0, %1 accumulate at [64*i0 + d1]
}

// CHECK-LABEL: @a_schedule_for_a_cpu_is_replaced
// CHECK-SAME:  schedule [tiled_transpose<warps = 4, row_axes = 1, rows = 32, columns = 64>]
kernel.func @a_schedule_for_a_cpu_is_replaced(%x: !kernel.buffer<f32, 4096>) -> (%y: !kernel.buffer<f32, 4096>) pointwise [d0 < 64, d1 < 64] schedule [vector_loop<lanes = 4, columns = 8>] {
  %0 = kernel.load %x at [64*d1 + d0] : f32
  kernel.store %y, %0 at [64*d0 + d1]
}

// CHECK-LABEL: @a_schedule_that_is_given_stays
// CHECK-SAME:  schedule [tiled_loop<warps = 2, block = 64>]
kernel.func @a_schedule_that_is_given_stays(%x: !kernel.buffer<f32, 64>) -> (%y: !kernel.buffer<f32, 64>) pointwise [d0 < 64] schedule [tiled_loop<warps = 2, block = 64>] {
  %0 = kernel.load %x at [d0] : f32
  kernel.store %y, %0 at [d0]
}

// CHECK-LABEL: @a_long_sum_repays_a_large_tile_under_an_activation
// CHECK-SAME:  m = 128, n = 256
kernel.func @a_long_sum_repays_a_large_tile_under_an_activation(%x: !kernel.buffer<bf16, 16777216>) -> (%y: !kernel.buffer<f32, 16777216>) contraction [m < 4096, n < 4096, k < 4096] {
  %0 = kernel.load %x at [4096*m + k] : bf16
  %1 = kernel.load %x at [4096*n + k] : bf16
  %2 = kernel.contract %0, %1 : (bf16, bf16) -> f32
  %3 = math.exp %2 : f32
  kernel.store %y, %3 at [4096*m + n]
}

// CHECK-LABEL: @a_short_one_does_not
// CHECK-SAME:  m = 128, n = 128
kernel.func @a_short_one_does_not(%x: !kernel.buffer<bf16, 16777216>) -> (%y: !kernel.buffer<f32, 16777216>) contraction [m < 4096, n < 4096, k < 512] {
  %0 = kernel.load %x at [4096*m + k] : bf16
  %1 = kernel.load %x at [4096*n + k] : bf16
  %2 = kernel.contract %0, %1 : (bf16, bf16) -> f32
  %3 = math.exp %2 : f32
  kernel.store %y, %3 at [4096*m + n]
}

// CHECK-LABEL: @long_causal_attention_of_wide_heads
// CHECK-SAME:  n = 256, k = 256, j = 32, peeled, last_first>
kernel.func @long_causal_attention_of_wide_heads(%x: !kernel.buffer<bf16, 262144>) -> (%y: !kernel.buffer<f32, 262144>) attention [m < 1024, n < 256, k < 256, j < 1024] {
  %0 = kernel.load %x at [256*m + k] : bf16
  %1 = kernel.load %x at [256*j + k] : bf16
  %2 = kernel.load %x at [256*j + n] : bf16
  %3 = kernel.attend %0, %1, %2 scale 0.125 causal : (bf16, bf16, bf16) -> f32
  kernel.store %y, %3 at [256*m + n]
}

// CHECK-LABEL: @a_thread_takes_whole_windows
// CHECK-SAME:  rows = 256, columns = 1, unrolled>
kernel.func @a_thread_takes_whole_windows(%x: !kernel.buffer<f32, 4260096>) -> (%y: !kernel.buffer<f32, 4194304>) reduction [d0 < 256, d1 < 256, d2 < 64, r0 < 3, r1 < 3] {
  %0 = kernel.load %x at [16512*d0 + 16512*r0 + 64*d1 + 64*r1 + d2] : f32
  %1 = kernel.reduce "max" %0 : f32
  kernel.store %y, %1 at [16384*d0 + 64*d1 + d2]
}

// CHECK-LABEL: @threads_share_a_short_row_that_lies_together
// CHECK-SAME:  rows = 64, columns = 16>
kernel.func @threads_share_a_short_row_that_lies_together(%x: !kernel.buffer<f32, 16777216>) -> (%y: !kernel.buffer<f32, 1048576>) reduction [d0 < 1048576, r0 < 16] {
  %0 = kernel.load %x at [16*d0 + r0] : f32
  %1 = kernel.reduce "max" %0 : f32
  kernel.store %y, %1 at [d0]
}
