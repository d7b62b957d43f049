// RUN: transroad-opt %s -t triton | filecheck %s

// CHECK-LABEL: def four_bits_are_a_tile_of_half_the_length(
// CHECK:       for k_start in range(0, 512, BLOCK_K):
// CHECK:         [[BYTES:k_over_2]] = k_start // BLOCK_K * 128 + tl.arange(0, 128)
// CHECK-NEXT:    codes = tl.load(codes_ptr + (256 * n[:, None] + [[BYTES]][None, :]))
// CHECK-NEXT:    tl.interleave(codes & 15, (codes >> 4) & 15)
// CHECK-NEXT:    [[GROUPS:k_over_32]] = k_start // BLOCK_K * 8 + tl.arange(0, 8)
// CHECK-NEXT:    scales = tl.load(scales_ptr + (64 * [[GROUPS]][None, :] + n[:, None]))
// CHECK-NOT:     tl.load
// CHECK:         product = tl.dot(weight, tl.trans(x), product)
kernel.func @four_bits_are_a_tile_of_half_the_length(%x: !kernel.buffer<bf16, 8192>, %codes: !kernel.buffer<i8, 16384>, %scales: !kernel.buffer<f32, 1024>) -> (%y: !kernel.buffer<f32, 1024>) contraction [m < 16, n < 64, k < 512] {
  %0 = kernel.load %x at [512*m + k] : bf16
  %1 = kernel.load %codes at [256*n + k floordiv 2] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 32)] : f32
  %3 = arith.constant 8.0 : f32
  %half = kernel.index at [k mod 2] : i64
  %4 = kernel.decode %1, %2, %3, %half format "uint4" rounds_activations : (i8, f32, f32, i64) -> f32
  %w = arith.truncf %4 : f32 to bf16
  %5 = kernel.contract %0, %w : (bf16, bf16) -> f32
  kernel.store %y, %5 at [64*m + n]
}

// CHECK-LABEL: def a_value_and_its_residual_are_multiplied(
// CHECK:       for k_start in tl.range(0, 512, BLOCK_K, num_stages=4):
// CHECK:         value, value_scale, value_rest = quantize_int8(x)
// CHECK-NEXT:    residual, residual_scale, residual_rest = quantize_int8(value_rest)
// CHECK-NEXT:    tl.dot(value, operand, out_dtype=tl.int32)
// CHECK-NEXT:    tl.dot(residual, operand, out_dtype=tl.int32)
kernel.func @a_value_and_its_residual_are_multiplied(%x: !kernel.buffer<f32, 32768>, %codes: !kernel.buffer<i8, 32768>, %scales: !kernel.buffer<f32, 512>) -> (%y: !kernel.buffer<f32, 4096>) contraction [m < 64, n < 64, k < 512] {
  %0 = kernel.load %x at [512*m + k] : f32
  %1 = kernel.load %codes at [512*n + k] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 64)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "int8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}

// CHECK-LABEL: def fp8_is_summed_at_full_precision(
// CHECK:       tl.dot(value, operand, max_num_imprecise_acc=0)
// CHECK-NEXT:  tl.dot(residual, operand, max_num_imprecise_acc=0)
kernel.func @fp8_is_summed_at_full_precision(%x: !kernel.buffer<f32, 32768>, %codes: !kernel.buffer<i8, 32768>, %scales: !kernel.buffer<f32, 128>) -> (%y: !kernel.buffer<f32, 4096>) contraction [m < 64, n < 64, k < 512] {
  %0 = kernel.load %x at [512*m + k] : f32
  %1 = kernel.load %codes at [512*n + k] : i8
  %2 = kernel.load %scales at [n + 64*(k floordiv 256)] : f32
  %3 = arith.constant 0.0 : f32
  %4 = kernel.decode %1, %2, %3 format "fp8" rounds_activations : (i8, f32, f32) -> f32
  %5 = kernel.contract %0, %4 : f32
  kernel.store %y, %5 at [64*m + n]
}
