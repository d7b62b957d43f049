// RUN: transroad-opt %s -p block-experts | filecheck %s

!w = tensor<4x16x8xf32>

// CHECK-LABEL: @many_rows_share_a_matrix
// CHECK:       ge.gather_matmul {{.*}} (tensor<11x32x16xf32>, tensor<4x16x8xf32>, tensor<11xi64>)
func.func @many_rows_share_a_matrix(%x: tensor<256x1x16xf32>, %w: !w, %picks: tensor<256xi64>) -> tensor<256x1x8xf32> {
  %y = ge.gather_matmul %x, %w, %picks : (tensor<256x1x16xf32>, !w, tensor<256xi64>) -> tensor<256x1x8xf32>
  func.return %y : tensor<256x1x8xf32>
}

// CHECK-LABEL: @few_rows_stay
// CHECK-NEXT:  ge.gather_matmul %x, %w, %picks
func.func @few_rows_stay(%x: tensor<2x1x16xf32>, %w: !w, %picks: tensor<2xi64>) -> tensor<2x1x8xf32> {
  %y = ge.gather_matmul %x, %w, %picks : (tensor<2x1x16xf32>, !w, tensor<2xi64>) -> tensor<2x1x8xf32>
  func.return %y : tensor<2x1x8xf32>
}

// CHECK-LABEL: @blocks_stay
// CHECK-NEXT:  ge.gather_matmul %x, %w, %picks
func.func @blocks_stay(%x: tensor<256x2x16xf32>, %w: !w, %picks: tensor<256xi64>) -> tensor<256x2x8xf32> {
  %y = ge.gather_matmul %x, %w, %picks : (tensor<256x2x16xf32>, !w, tensor<256xi64>) -> tensor<256x2x8xf32>
  func.return %y : tensor<256x2x8xf32>
}
