// RUN: transroad-opt %s -p select-cpu-schedules | filecheck %s
// RUN: transroad-opt %s -p 'select-cpu-schedules{lanes=8 registers=16}' | filecheck %s --check-prefix=AVX2
// RUN: transroad-opt %s -p 'select-cpu-schedules{cache-bytes=17179869184}' | filecheck %s --check-prefix=HUGE

// CHECK-LABEL: @a_packed_weight_is_read_in_place
// CHECK-SAME:  schedule [packed_gemm<lanes = 16, mr = 6, nr = 64, kc = 256, cache_bytes = 262144, lhs = in_place, lhs_stride = 1, prefetch_tiles = 8, register_epilogue>]
// AVX2-LABEL:  @a_packed_weight_is_read_in_place
// AVX2-SAME:   nr = 16, {{.*}} pack_rhs
// HUGE:        cache_bytes = 2147483647,
kernel.func @a_packed_weight_is_read_in_place(%x: !kernel.buffer<f32, 25600>, %w: !kernel.buffer<f32, 32768, panels [64]>) -> (%y: !kernel.buffer<f32, 12800>) contraction [m < 100, n < 128, k < 256] {
  %0 = kernel.load %x at [256*m + k] : f32
  %1 = kernel.load %w at [16320*(n floordiv 64) + 64*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [128*m + n]
}

// CHECK-LABEL: @one_row_of_a_row_major_matrix_is_a_gemv
// CHECK-SAME:  schedule [gemv<lanes = 16, unroll = 8>]
kernel.func @one_row_of_a_row_major_matrix_is_a_gemv(%x: !kernel.buffer<f32, 256>, %w: !kernel.buffer<f32, 32768>) -> (%y: !kernel.buffer<f32, 128>) contraction [m < 1, n < 128, k < 256] {
  %0 = kernel.load %x at [k] : f32
  %1 = kernel.load %w at [128*k + n] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [n]
}

// CHECK-LABEL: @symbolic_rows_get_a_schedule_for_each_range
// CHECK-SAME:  schedule [swapped_gemm<lanes = 16, mr = 8, nr = 16>, dot_product<lanes = 16, mr = 6>, packed_gemm<{{.*}} pack_rhs, prefetch_tiles = 3, register_epilogue>]
kernel.func @symbolic_rows_get_a_schedule_for_each_range(%x: !kernel.buffer<f32, 256*s0>, %w: !kernel.buffer<f32, 32768>) -> (%y: !kernel.buffer<f32, 128*s0>) contraction [m < s0, n < 128, k < 256] sizes [s0 = 16] {
  %0 = kernel.load %x at [256*m + k] : f32
  %1 = kernel.load %w at [256*n + k] : f32
  %2 = kernel.contract %0, %1 : f32
  kernel.store %y, %2 at [128*m + n]
}

// CHECK-LABEL: @a_strided_load_is_transposed
// CHECK-SAME:  schedule [vector_loop<lanes = 16, columns = 64, transposed = d0>]
kernel.func @a_strided_load_is_transposed(%x: !kernel.buffer<f32, 4096>) -> (%y: !kernel.buffer<f32, 4096>) pointwise [d0 < 64, d1 < 64] {
  %0 = kernel.load %x at [64*d1 + d0] : f32
  kernel.store %y, %0 at [64*d0 + d1]
}

// CHECK-LABEL: @a_long_sum_of_columns_runs_across_rows_in_float64
// CHECK-SAME:  schedule [vector_reduction<lanes = 16, axis = d0, unroll = 4, wide_sums>]
kernel.func @a_long_sum_of_columns_runs_across_rows_in_float64(%x: !kernel.buffer<f32, 262144>) -> (%y: !kernel.buffer<f32, 1024>) reduction [d0 < 1024, r0 < 256] {
  %0 = kernel.load %x at [1024*r0 + d0] : f32
  %1 = kernel.reduce "sum" %0 : f32
  kernel.store %y, %1 at [d0]
}

// CHECK-LABEL: @one_query_reads_its_keys_in_place
// CHECK-SAME:  schedule [decode_attention<
kernel.func @one_query_reads_its_keys_in_place(%q: !kernel.buffer<f32, 64>, %kv: !kernel.buffer<f32, 6400>) -> (%y: !kernel.buffer<f32, 64>) attention [m < 1, n < 64, k < 64, j < 100] {
  %0 = kernel.load %q at [k] : f32
  %1 = kernel.load %kv at [64*j + k] : f32
  %2 = kernel.load %kv at [64*j + n] : f32
  %3 = kernel.attend %0, %1, %2 scale 0.125 : f32
  kernel.store %y, %3 at [n]
}

// CHECK-LABEL: @a_schedule_that_is_given_stays
// CHECK-SAME:  schedule [vector_loop<lanes = 4, columns = 8>]
kernel.func @a_schedule_that_is_given_stays(%x: !kernel.buffer<f32, 64>) -> (%y: !kernel.buffer<f32, 64>) pointwise [d0 < 64] schedule [vector_loop<lanes = 4, columns = 8>] {
  %0 = kernel.load %x at [d0] : f32
  kernel.store %y, %0 at [d0]
}
