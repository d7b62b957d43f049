// RUN: transroad-opt %s -p recover | filecheck %s

// CHECK-LABEL: @attention
// CHECK-NEXT:  ge.transpose %k
// CHECK-NEXT:  ge.attention %q, {{.*}}, %v scale 0.25
// CHECK-NEXT:  func.return
func.func @attention(%q: tensor<2x4x8xf32>, %k: tensor<2x8x4xf32>, %v: tensor<2x4x8xf32>) -> tensor<2x4x8xf32> {
  %s = ge.matmul %q, %k : (tensor<2x4x8xf32>, tensor<2x8x4xf32>) -> tensor<2x4x4xf32>
  %four = ge.constant 4.0 : tensor<2x4x4xf32>
  %x = ge.div %s, %four : tensor<2x4x4xf32>
  %max = ge.max %x axes [2] : tensor<2x4x4xf32> to tensor<2x4x1xf32>
  %top = ge.broadcast %max : tensor<2x4x1xf32> to tensor<2x4x4xf32>
  %d = ge.sub %x, %top : tensor<2x4x4xf32>
  %e = ge.exp %d : tensor<2x4x4xf32>
  %sum = ge.sum %e axes [2] : tensor<2x4x4xf32> to tensor<2x4x1xf32>
  %total = ge.broadcast %sum : tensor<2x4x1xf32> to tensor<2x4x4xf32>
  %p = ge.div %e, %total : tensor<2x4x4xf32>
  %y = ge.matmul %p, %v : (tensor<2x4x4xf32>, tensor<2x4x8xf32>) -> tensor<2x4x8xf32>
  func.return %y : tensor<2x4x8xf32>
}

// What replaces a NaN comes first, so that the select can be the epilogue of attention's kernel.
// CHECK-LABEL: @a_guard_against_nan
// CHECK:       ge.sum
// CHECK:       ge.attention
// CHECK-NOT:   ge.sum
// CHECK:       ge.select
func.func @a_guard_against_nan(%q: tensor<2x4x8xf32>, %k: tensor<2x8x4xf32>, %v: tensor<2x4x8xf32>) -> tensor<2x4x8xf32> {
  %s = ge.matmul %q, %k : (tensor<2x4x8xf32>, tensor<2x8x4xf32>) -> tensor<2x4x4xf32>
  %four = ge.constant 4.0 : tensor<2x4x4xf32>
  %x = ge.div %s, %four : tensor<2x4x4xf32>
  %max = ge.max %x axes [2] : tensor<2x4x4xf32> to tensor<2x4x1xf32>
  %top = ge.broadcast %max : tensor<2x4x1xf32> to tensor<2x4x4xf32>
  %d = ge.sub %x, %top : tensor<2x4x4xf32>
  %e = ge.exp %d : tensor<2x4x4xf32>
  %sum = ge.sum %e axes [2] : tensor<2x4x4xf32> to tensor<2x4x1xf32>
  %total = ge.broadcast %sum : tensor<2x4x1xf32> to tensor<2x4x4xf32>
  %p = ge.div %e, %total : tensor<2x4x4xf32>
  %is_nan = ge.ne %p, %p : (tensor<2x4x4xf32>, tensor<2x4x4xf32>) -> tensor<2x4x4xi1>
  %zero = ge.constant 0.0 : tensor<2x4x4xf32>
  %guarded = ge.select %is_nan, %zero, %p : (tensor<2x4x4xi1>, tensor<2x4x4xf32>, tensor<2x4x4xf32>) -> tensor<2x4x4xf32>
  %y = ge.matmul %guarded, %v : (tensor<2x4x4xf32>, tensor<2x4x8xf32>) -> tensor<2x4x8xf32>
  func.return %y : tensor<2x4x8xf32>
}

// CHECK-LABEL: @weights_that_are_returned_are_left
// CHECK-NOT:   ge.attention
func.func @weights_that_are_returned_are_left(%q: tensor<2x4x8xf32>, %k: tensor<2x8x4xf32>, %v: tensor<2x4x8xf32>) -> (tensor<2x4x8xf32>, tensor<2x4x4xf32>) {
  %s = ge.matmul %q, %k : (tensor<2x4x8xf32>, tensor<2x8x4xf32>) -> tensor<2x4x4xf32>
  %four = ge.constant 4.0 : tensor<2x4x4xf32>
  %x = ge.div %s, %four : tensor<2x4x4xf32>
  %max = ge.max %x axes [2] : tensor<2x4x4xf32> to tensor<2x4x1xf32>
  %top = ge.broadcast %max : tensor<2x4x1xf32> to tensor<2x4x4xf32>
  %d = ge.sub %x, %top : tensor<2x4x4xf32>
  %e = ge.exp %d : tensor<2x4x4xf32>
  %sum = ge.sum %e axes [2] : tensor<2x4x4xf32> to tensor<2x4x1xf32>
  %total = ge.broadcast %sum : tensor<2x4x1xf32> to tensor<2x4x4xf32>
  %p = ge.div %e, %total : tensor<2x4x4xf32>
  %y = ge.matmul %p, %v : (tensor<2x4x4xf32>, tensor<2x4x8xf32>) -> tensor<2x4x8xf32>
  func.return %y, %p : tensor<2x4x8xf32>, tensor<2x4x4xf32>
}

// CHECK-LABEL: @a_softmax_over_queries_is_left
// CHECK-NOT:   ge.attention
func.func @a_softmax_over_queries_is_left(%q: tensor<2x4x8xf32>, %k: tensor<2x8x4xf32>, %v: tensor<2x4x8xf32>) -> tensor<2x4x8xf32> {
  %s = ge.matmul %q, %k : (tensor<2x4x8xf32>, tensor<2x8x4xf32>) -> tensor<2x4x4xf32>
  %four = ge.constant 4.0 : tensor<2x4x4xf32>
  %x = ge.div %s, %four : tensor<2x4x4xf32>
  %max = ge.max %x axes [1] : tensor<2x4x4xf32> to tensor<2x1x4xf32>
  %top = ge.broadcast %max : tensor<2x1x4xf32> to tensor<2x4x4xf32>
  %d = ge.sub %x, %top : tensor<2x4x4xf32>
  %e = ge.exp %d : tensor<2x4x4xf32>
  %sum = ge.sum %e axes [1] : tensor<2x4x4xf32> to tensor<2x1x4xf32>
  %total = ge.broadcast %sum : tensor<2x1x4xf32> to tensor<2x4x4xf32>
  %p = ge.div %e, %total : tensor<2x4x4xf32>
  %y = ge.matmul %p, %v : (tensor<2x4x4xf32>, tensor<2x4x8xf32>) -> tensor<2x4x8xf32>
  func.return %y : tensor<2x4x8xf32>
}

// CHECK-LABEL: @norm
// CHECK-NEXT:  ge.mul %x, %x
// CHECK-NEXT:  ge.sum
// CHECK-NEXT:  ge.rsqrt
// CHECK-NEXT:  ge.broadcast
// CHECK-NEXT:  ge.mul %x
func.func @norm(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %two = ge.constant 2.0 : tensor<4x8xf32>
  %squares = ge.pow %x, %two : tensor<4x8xf32>
  %sum = ge.sum %squares axes [1] : tensor<4x8xf32> to tensor<4x1xf32>
  %root = ge.sqrt %sum : tensor<4x1xf32>
  %wide = ge.broadcast %root : tensor<4x1xf32> to tensor<4x8xf32>
  %y = ge.div %x, %wide : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}

// CHECK-LABEL: @other_powers_and_roots_are_left
// CHECK:       ge.pow
// CHECK:       ge.sqrt
func.func @other_powers_and_roots_are_left(%x: tensor<4x8xf32>, %c: tensor<4x1xf32>) -> tensor<4x8xf32> {
  %exponent = ge.constant 2.5 : tensor<4x8xf32>
  %power = ge.pow %x, %exponent : tensor<4x8xf32>
  %root = ge.sqrt %c : tensor<4x1xf32>
  %wide = ge.broadcast %root : tensor<4x1xf32> to tensor<4x8xf32>
  %y = ge.div %power, %wide : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}

// CHECK-LABEL: @gelu
// CHECK-NOT:   ge.div
// CHECK:       %gelu = ge.mul
func.func @gelu(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %root = ge.constant 1.41421354 : tensor<4x8xf32>
  %one = ge.constant 1.0 : tensor<4x8xf32>
  %half = ge.constant 0.5 : tensor<4x8xf32>
  %a = ge.div %x, %root : tensor<4x8xf32>
  %b = ge.erf %a : tensor<4x8xf32>
  %c = ge.add %b, %one : tensor<4x8xf32>
  %d = ge.mul %x, %c : tensor<4x8xf32>
  %y = ge.mul %d, %half : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}

// CHECK-LABEL: @another_curve_is_left
// CHECK:       ge.div
func.func @another_curve_is_left(%x: tensor<4x8xf32>) -> tensor<4x8xf32> {
  %root = ge.constant 1.4142 : tensor<4x8xf32>
  %one = ge.constant 1.0 : tensor<4x8xf32>
  %half = ge.constant 0.5 : tensor<4x8xf32>
  %a = ge.div %x, %root : tensor<4x8xf32>
  %b = ge.erf %a : tensor<4x8xf32>
  %c = ge.add %b, %one : tensor<4x8xf32>
  %d = ge.mul %x, %c : tensor<4x8xf32>
  %y = ge.mul %d, %half : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}
