// RUN: transroad-opt %s -p 'split-sums{pieces=4}' | filecheck %s

// CHECK-LABEL: @a_long_product_with_few_results
// CHECK:       ge.matmul {{.*}} -> tensor<4x9x8xf32>
// CHECK-NEXT:  ge.sum {{.*}} axes [0]
func.func @a_long_product_with_few_results(%a: tensor<9x8192xf32>, %b: tensor<8192x8xf32>) -> tensor<9x8xf32> {
  %c = ge.matmul %a, %b : (tensor<9x8192xf32>, tensor<8192x8xf32>) -> tensor<9x8xf32>
  func.return %c : tensor<9x8xf32>
}

// CHECK-LABEL: @a_long_reduction
// CHECK:       ge.max {{.*}} to tensor<4x1xf32>
// CHECK-NEXT:  ge.max {{.*}} to tensor<1x1xf32>
func.func @a_long_reduction(%x: tensor<32768xf32>) -> tensor<1xf32> {
  %y = ge.max %x axes [0] : tensor<32768xf32> to tensor<1xf32>
  func.return %y : tensor<1xf32>
}

// CHECK-LABEL: @many_results_or_a_short_sum_are_left
// CHECK-NEXT:  ge.sum %many
// CHECK-NEXT:  ge.sum %short
// CHECK-NEXT:  func.return
func.func @many_results_or_a_short_sum_are_left(%many: tensor<64x32768xf32>, %short: tensor<512xf32>) -> (tensor<64x1xf32>, tensor<1xf32>) {
  %a = ge.sum %many axes [1] : tensor<64x32768xf32> to tensor<64x1xf32>
  %b = ge.sum %short axes [0] : tensor<512xf32> to tensor<1xf32>
  func.return %a, %b : tensor<64x1xf32>, tensor<1xf32>
}

// CHECK-LABEL: @sums_of_deviations_share_them_in_the_new_shape
// CHECK:       %[[D:\w+]] = ge.sub {{.*}} : tensor<4x8192xf32>
// CHECK-NEXT:  ge.sum %[[D]]
// CHECK-NOT:   ge.sub
// CHECK:       ge.mul %[[D]], %[[D]]
func.func @sums_of_deviations_share_them_in_the_new_shape(%x: tensor<32768xf32>, %mean: tensor<1xf32>) -> (tensor<1xf32>, tensor<1xf32>) {
  %repeated = ge.broadcast %mean : tensor<1xf32> to tensor<32768xf32>
  %d = ge.sub %x, %repeated : tensor<32768xf32>
  %a = ge.sum %d axes [0] : tensor<32768xf32> to tensor<1xf32>
  %square = ge.mul %d, %d : tensor<32768xf32>
  %b = ge.sum %square axes [0] : tensor<32768xf32> to tensor<1xf32>
  func.return %a, %b : tensor<1xf32>, tensor<1xf32>
}

// CHECK-LABEL: @other_differences_are_taken_once
// CHECK-NEXT:  ge.sub %x, %y : tensor<32768xf32>
// CHECK-NOT:   ge.sub
// CHECK:       func.return
func.func @other_differences_are_taken_once(%x: tensor<32768xf32>, %y: tensor<32768xf32>) -> tensor<1xf32> {
  %d = ge.sub %x, %y : tensor<32768xf32>
  %a = ge.sum %d axes [0] : tensor<32768xf32> to tensor<1xf32>
  func.return %a : tensor<1xf32>
}

// CHECK-LABEL: @parts_keep_their_precision
// CHECK:       ge.matmul {{.*}} keeps_precision {{.*}} -> tensor<4x9x8xf32>
func.func @parts_keep_their_precision(%a: tensor<9x8192xf32>, %b: tensor<8192x8xf32>) -> tensor<9x8xf32> {
  %c = ge.matmul %a, %b keeps_precision : (tensor<9x8192xf32>, tensor<8192x8xf32>) -> tensor<9x8xf32>
  func.return %c : tensor<9x8xf32>
}

// CHECK-LABEL: @large_columns_are_cut_and_rows_are_not
// CHECK:       ge.sum {{.*}} to tensor<2x1x32xf32>
// CHECK:       ge.sum %rows axes [1] : tensor<32x8192xf32>
func.func @large_columns_are_cut_and_rows_are_not(%columns: tensor<8192x32xf32>, %rows: tensor<32x8192xf32>) -> (tensor<1x32xf32>, tensor<32x1xf32>) {
  %a = ge.sum %columns axes [0] : tensor<8192x32xf32> to tensor<1x32xf32>
  %b = ge.sum %rows axes [1] : tensor<32x8192xf32> to tensor<32x1xf32>
  func.return %a, %b : tensor<1x32xf32>, tensor<32x1xf32>
}

// CHECK-LABEL: @a_prime_length_leaves_a_rest
// CHECK-DAG:   ge.mul {{.*}} : tensor<43xf32>
// CHECK-DAG:   ge.sum {{.*}} : tensor<43xf32> to tensor<1xf32>
// CHECK-DAG:   ge.sum {{.*}} : tensor<4x4992xf32> to tensor<4x1xf32>
// CHECK:       ge.concat {{.*}} tensor<5x1xf32>
func.func @a_prime_length_leaves_a_rest(%x: tensor<20011xf32>) -> tensor<1xf32> {
  %square = ge.mul %x, %x : tensor<20011xf32>
  %y = ge.sum %square axes [0] : tensor<20011xf32> to tensor<1xf32>
  func.return %y : tensor<1xf32>
}
