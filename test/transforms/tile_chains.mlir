// RUN: transroad-opt %s -p fuse,lower-to-tasks,resolve-aliases -o %t
// RUN: transroad-opt %t -p 'tile-chains{cache-bytes=65536}' | filecheck %s

!x = tensor<512x8xf32>
!up = tensor<8x64xf32>
!wide = tensor<512x64xf32>
!down = tensor<64x8xf32>

// CHECK: kernel.func @matmul_wide_strip({{.*}} -> (%wide: !kernel.buffer<f32, 8192>) contraction [m < 128,
// CHECK:   kernel.load %x at [8*m + 8*s0 + k]
// CHECK:   kernel.store %wide, {{.*}} at [64*m + n]
// CHECK: kernel.func @matmul_y_strip(
// CHECK:   kernel.load %wide at [64*m + 64*s0 + k - s1]

// CHECK-LABEL: @strips_take_turns
// CHECK-NEXT:  %wide = task.alloc : !ge.ref<tensor<8192xf32>>
// CHECK:       task.launch @matmul_wide_strip %x, %up -> %wide sizes [0, 0]
// CHECK-NEXT:  task.launch @matmul_y_strip %wide, %down -> %y sizes [0, 0] partial
// CHECK-NEXT:  task.launch @matmul_wide_strip %x, %up -> %wide sizes [128, 0]
// CHECK-NEXT:  task.launch @matmul_y_strip %wide, %down -> %y sizes [128, 8192] partial
func.func @strips_take_turns(%x: !x, %up: !up, %down: !down) -> !x {
  %wide = ge.matmul %x, %up : (!x, !up) -> !wide
  %y = ge.matmul %wide, %down : (!wide, !down) -> !x
  func.return %y : !x
}

// CHECK-LABEL: @a_result_is_needed_whole
// CHECK-NOT:   _strip
func.func @a_result_is_needed_whole(%x: !x, %up: !up, %down: !down) -> (!x, !wide) {
  %wide = ge.matmul %x, %up : (!x, !up) -> !wide
  %y = ge.matmul %wide, %down : (!wide, !down) -> !x
  func.return %y, %wide : !x, !wide
}

// CHECK-LABEL: @each_row_needs_all_rows
// CHECK-NOT:   _strip
func.func @each_row_needs_all_rows(%x: !x, %up: !up, %mix: tensor<8x512xf32>) -> !up {
  %wide = ge.matmul %x, %up : (!x, !up) -> !wide
  %y = ge.matmul %mix, %wide : (tensor<8x512xf32>, !wide) -> !up
  func.return %y : !up
}
