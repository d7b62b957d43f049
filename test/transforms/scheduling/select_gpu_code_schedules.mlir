// RUN: transroad-opt %s -p select-gpu-schedules | filecheck %s
// RUN: transroad-opt %s -p 'select-gpu-schedules{capability=80}' | filecheck %s --check-prefix OLD

// CHECK-LABEL: @few_rows_give_each_warp_a_group
// CHECK-SAME:  schedule [quantized_matmul<warps = 4, stages = 4, m = 16, n = 64, k = 128, kc = 32>]
kernel.func @few_rows_give_each_warp_a_group(%x: !kernel.buffer<f32, 8192>, %codes: !kernel.buffer<i8, 8388608>, %scales: !kernel.buffer<f32, 524288>) -> (%y: !kernel.buffer<f32, 8192>) contraction [m < 2, n < 4096, k < 4096] {
  %0 = kernel.load %x at [4096*m + k] : f32
  %1 = kernel.load %codes at [2048*n + k floordiv 2] : i8
  %2 = kernel.load %scales at [n + 4096*(k floordiv 32)] : f32
  %3 = arith.constant 8.0 : f32
  %half = kernel.index at [k mod 2] : i64
  %4 = kernel.decode %1, %2, %3, %half format "uint4" rounds_activations : (i8, f32, f32, i64) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [4096*m + n]
}

// CHECK-LABEL: @many_rows_take_a_group_at_a_time
// CHECK-SAME:  schedule [quantized_matmul<warps = 8, stages = 3, m = 128, n = 64, k = 64, kc = 64>]
kernel.func @many_rows_take_a_group_at_a_time(%x: !kernel.buffer<f32, 4194304>, %codes: !kernel.buffer<i8, 16777216>, %scales: !kernel.buffer<f32, 131072>) -> (%y: !kernel.buffer<f32, 4194304>) contraction [m < 1024, n < 4096, k < 4096] {
  %0 = kernel.load %x at [4096*m + k] : f32
  %1 = kernel.load %codes at [4096*n + k] : i8
  %2 = kernel.load %scales at [n + 4096*(k floordiv 128)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [4096*m + n]
}

// CHECK-LABEL: @fp8_is_decoded_on_an_older_gpu
// CHECK-SAME:  schedule [quantized_matmul<
// OLD-LABEL:   @fp8_is_decoded_on_an_older_gpu
// OLD-SAME:    schedule [decoding_matmul<
kernel.func @fp8_is_decoded_on_an_older_gpu(%x: !kernel.buffer<f32, 8192>, %codes: !kernel.buffer<i8, 16777216>, %scales: !kernel.buffer<f32, 8192>) -> (%y: !kernel.buffer<f32, 8192>) contraction [m < 2, n < 4096, k < 4096] {
  %0 = kernel.load %x at [4096*m + k] : f32
  %1 = kernel.load %codes at [4096*n + k] : i8
  %2 = kernel.load %scales at [n + 4096*(k floordiv 2048)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "fp8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [4096*m + n]
}

// CHECK-LABEL: @bfloat16_is_not_rounded
// CHECK-SAME:  schedule [decoding_matmul<warps = 8, stages = 3, m = 128, n = 128, k = 128, kc = 32>]
kernel.func @bfloat16_is_not_rounded(%x: !kernel.buffer<bf16, 4194304>, %codes: !kernel.buffer<i8, 8388608>, %scales: !kernel.buffer<f32, 524288>) -> (%y: !kernel.buffer<f32, 4194304>) contraction [m < 1024, n < 4096, k < 4096] {
  %0 = kernel.load %x at [4096*m + k] : bf16
  %1 = kernel.load %codes at [2048*n + k floordiv 2] : i8
  %2 = kernel.load %scales at [n + 4096*(k floordiv 32)] : f32
  %3 = arith.constant 8.0 : f32
  %half = kernel.index at [k mod 2] : i64
  %4 = kernel.decode %1, %2, %3, %half format "uint4" rounds_activations : (i8, f32, f32, i64) -> f32
  %w = arith.truncf %4 : f32 to bf16
  %5 = kernel.contract %0, %w : (bf16, bf16) -> f32
  kernel.store %y, %5 at [4096*m + n]
}

// CHECK-LABEL: @float32_is_rounded_only_if_the_decode_allows
// CHECK-SAME:  schedule [decoding_matmul<
kernel.func @float32_is_rounded_only_if_the_decode_allows(%x: !kernel.buffer<f32, 128>, %codes: !kernel.buffer<i8, 4096>, %scales: !kernel.buffer<f32, 128>) -> (%y: !kernel.buffer<f32, 128>) contraction [m < 2, n < 64, k < 64] {
  %0 = kernel.load %x at [64*m + k] : f32
  %1 = kernel.load %codes at [64*n + k] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 32)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}

// CHECK-LABEL: @a_sum_across_groups_is_plain
// CHECK-SAME:  schedule [tiled_matmul<
kernel.func @a_sum_across_groups_is_plain(%x: !kernel.buffer<f32, 128>, %codes: !kernel.buffer<i8, 4096>, %scales: !kernel.buffer<f32, 128>) -> (%y: !kernel.buffer<f32, 128>) contraction [m < 2, n < 64, k < 64] {
  %0 = kernel.load %x at [64*m + k] : f32
  %1 = kernel.load %codes at [64*k + n] : i8
  %2 = kernel.load %scales at [k + 64*(n floordiv 32)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}
