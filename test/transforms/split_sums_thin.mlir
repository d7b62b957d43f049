// RUN: transroad-opt %s -p 'split-sums{pieces=264 shortest-part=256}' | filecheck %s
// RUN: transroad-opt %s -p 'split-sums{pieces=264}' | filecheck %s --check-prefix WHOLE

// WHOLE:     @one_row_and_few_columns
// WHOLE-NOT: ge.sum

// CHECK-LABEL: @one_row_and_few_columns
// CHECK:       ge.matmul {{.*}} -> tensor<6x1x576xf32>
// CHECK-NEXT:  ge.sum {{.*}} axes [0]
func.func @one_row_and_few_columns(%a: tensor<1x1536xbf16>, %b: tensor<1536x576xbf16>) -> tensor<1x576xbf16> {
  %c = ge.matmul %a, %b : (tensor<1x1536xbf16>, tensor<1536x576xbf16>) -> tensor<1x576xbf16>
  func.return %c : tensor<1x576xbf16>
}

// Six parts of 280 terms would not be whole steps of a tensor core.
// CHECK-LABEL: @parts_stay_aligned
// CHECK:       ge.matmul {{.*}} -> tensor<5x1x576xf32>
func.func @parts_stay_aligned(%a: tensor<1x1680xbf16>, %b: tensor<1680x576xbf16>) -> tensor<1x576xbf16> {
  %y = ge.matmul %a, %b : (tensor<1x1680xbf16>, tensor<1680x576xbf16>) -> tensor<1x576xbf16>
  func.return %y : tensor<1x576xbf16>
}

// CHECK-LABEL: @a_small_weight_is_left
// CHECK-NEXT:  ge.matmul %a, %b
func.func @a_small_weight_is_left(%a: tensor<1x576xbf16>, %b: tensor<576x576xbf16>) -> tensor<1x576xbf16> {
  %c = ge.matmul %a, %b : (tensor<1x576xbf16>, tensor<576x576xbf16>) -> tensor<1x576xbf16>
  func.return %c : tensor<1x576xbf16>
}

// CHECK-LABEL: @many_columns_are_left
// CHECK-NEXT:  ge.matmul %a, %b
func.func @many_columns_are_left(%a: tensor<1x768xbf16>, %b: tensor<768x2048xbf16>) -> tensor<1x2048xbf16> {
  %c = ge.matmul %a, %b : (tensor<1x768xbf16>, tensor<768x2048xbf16>) -> tensor<1x2048xbf16>
  func.return %c : tensor<1x2048xbf16>
}

// CHECK-LABEL: @many_rows_are_left
// CHECK-NEXT:  ge.matmul %a, %b
func.func @many_rows_are_left(%a: tensor<128x1536xbf16>, %b: tensor<1536x576xbf16>) -> tensor<128x576xbf16> {
  %c = ge.matmul %a, %b : (tensor<128x1536xbf16>, tensor<1536x576xbf16>) -> tensor<128x576xbf16>
  func.return %c : tensor<128x576xbf16>
}

// CHECK-LABEL: @a_gemv_is_left
// CHECK-NOT:   ge.sum
func.func @a_gemv_is_left(%a: tensor<1x2048xbf16>, %w: tensor<576x2048xbf16>) -> tensor<1x576xbf16> {
  %b = ge.transpose %w axes [1, 0] : tensor<576x2048xbf16> to tensor<2048x576xbf16>
  %y = ge.matmul %a, %b : (tensor<1x2048xbf16>, tensor<2048x576xbf16>) -> tensor<1x576xbf16>
  func.return %y : tensor<1x576xbf16>
}
