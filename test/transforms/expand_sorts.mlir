// RUN: transroad-opt %s -p expand-sorts | filecheck %s

// CHECK-LABEL: @short_rows_are_ranked
// CHECK-NOT:   ge.argsort
// CHECK:       ge.sum {{.*}} tensor<3x8x8xi32>
// CHECK:       ge.scatter
func.func @short_rows_are_ranked(%x: tensor<3x8xf32>) -> tensor<3x8xi64> {
  %y = ge.argsort %x : tensor<3x8xf32> to tensor<3x8xi64>
  func.return %y : tensor<3x8xi64>
}

// CHECK-LABEL: @blocks_rule_out_most_of_a_long_row
// CHECK-NOT:   ge.argsort
// CHECK:       ge.max {{.*}} tensor<128x32xf32>
// CHECK-NOT:   ge.argsort
func.func @blocks_rule_out_most_of_a_long_row(%x: tensor<4096xf32>) -> tensor<4xi64> {
  %y = ge.argsort %x descending : tensor<4096xf32> to tensor<4xi64>
  func.return %y : tensor<4xi64>
}

// CHECK-LABEL: @a_whole_long_row_stays
// CHECK-NEXT:  ge.argsort %x
// CHECK-NEXT:  func.return
func.func @a_whole_long_row_stays(%x: tensor<129xf32>) -> tensor<129xi64> {
  %y = ge.argsort %x : tensor<129xf32> to tensor<129xi64>
  func.return %y : tensor<129xi64>
}
