// RUN: transroad-opt %s -t triton | filecheck %s

// CHECK-LABEL: def a_row_that_fits_has_no_loop(
// CHECK-NOT:   for r_start
// CHECK:       tl.sum(x, 1, keep_dims=True)
kernel.func @a_row_that_fits_has_no_loop(%x: !kernel.buffer<f32, 1024>) -> (%y: !kernel.buffer<f32, 8>) reduction [d0 < 8, r0 < 128] schedule [tiled_reduction<warps = 1, order = [d0], rows = 2, columns = 128>] {
  %0 = kernel.load %x at [128*d0 + r0] : f32
  %1 = kernel.reduce "sum" %0 : f32
  kernel.store %y, %1 at [d0]
}

// CHECK-LABEL: def a_longer_one_keeps_partial_sums(
// CHECK:       partial_sum = tl.full([BLOCK_ROW, BLOCK_R]
// CHECK-NEXT:  for r_start in range(0, 128, BLOCK_R):
// CHECK:         partial_sum += x
// CHECK-NEXT:  tl.sum(partial_sum, 1, keep_dims=True)
kernel.func @a_longer_one_keeps_partial_sums(%x: !kernel.buffer<f32, 1024>) -> (%y: !kernel.buffer<f32, 8>) reduction [d0 < 8, r0 < 128] schedule [tiled_reduction<warps = 1, order = [d0], rows = 2, columns = 32>] {
  %0 = kernel.load %x at [128*d0 + r0] : f32
  %1 = kernel.reduce "sum" %0 : f32
  kernel.store %y, %1 at [d0]
}
