// RUN: transroad-opt %s -t triton | filecheck %s

// CHECK-LABEL: def negate(x_ptr, y_ptr):
// CHECK:       # grid=(4,), num_warps=2, num_stages=1
// CHECK-NEXT:  BLOCK_I: tl.constexpr = 256
// CHECK:       i_mask = i < 1000
// CHECK-NEXT:  x = tl.load(x_ptr + i, mask=i_mask, other=0)
// CHECK:       tl.store(y_ptr + i, {{.*}}, mask=i_mask)
kernel.func @negate(%x: !kernel.buffer<f32, 1000>) -> (%y: !kernel.buffer<f32, 1000>) pointwise [d0 < 1000] schedule [tiled_loop<warps = 2, block = 256>] {
  %0 = kernel.load %x at [d0] : f32
  %1 = arith.negf %0 : f32
  kernel.store %y, %1 at [d0]
}

// CHECK-LABEL: def whole_blocks_need_no_mask(
// CHECK-NOT:   mask=
// CHECK:       x = tl.load(x_ptr + ({{.*}}row[:, None]{{.*}}))
// CHECK-NOT:   mask=
kernel.func @whole_blocks_need_no_mask(%x: !kernel.buffer<f32, 4096>) -> (%y: !kernel.buffer<f32, 4096>) pointwise [d0 < 64, d1 < 64] schedule [tiled_transpose<warps = 4, row_axes = 1, rows = 32, columns = 32>] {
  %0 = kernel.load %x at [64*d1 + d0] : f32
  kernel.store %y, %0 at [64*d0 + d1]
}
