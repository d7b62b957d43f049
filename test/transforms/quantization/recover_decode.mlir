// RUN: transroad-opt %s -p recover | filecheck %s

// CHECK-LABEL: @groups
// CHECK-NEXT:  %[[W:.+]] = ge.decode %q, %s, %z {{.*}}group 16{{.*}} -> tensor<8x32xbf16>
// CHECK-NEXT:  %[[T:.+]] = ge.transpose %[[W]]
// CHECK-NEXT:  ge.matmul %x, %[[T]]
// CHECK-NOT:   rounds_activations
func.func @groups(%x: tensor<3x32xbf16>, %q: tensor<8x32xi8>, %s: tensor<8x2xf32>, %z: tensor<8x2xi8>) -> tensor<3x8xbf16> {
  %q3 = ge.reshape %q : tensor<8x32xi8> to tensor<8x2x16xi8>
  %qf = ge.cast %q3 : tensor<8x2x16xi8> to tensor<8x2x16xf32>
  %z3 = ge.reshape %z : tensor<8x2xi8> to tensor<8x2x1xi8>
  %zf = ge.cast %z3 : tensor<8x2x1xi8> to tensor<8x2x1xf32>
  %zb = ge.broadcast %zf : tensor<8x2x1xf32> to tensor<8x2x16xf32>
  %s3 = ge.reshape %s : tensor<8x2xf32> to tensor<8x2x1xf32>
  %sb = ge.broadcast %s3 : tensor<8x2x1xf32> to tensor<8x2x16xf32>
  %d = ge.sub %qf, %zb : tensor<8x2x16xf32>
  %m = ge.mul %d, %sb : tensor<8x2x16xf32>
  %w = ge.reshape %m : tensor<8x2x16xf32> to tensor<8x32xf32>
  %h = ge.cast %w : tensor<8x32xf32> to tensor<8x32xbf16>
  %t = ge.transpose %h axes [1, 0] : tensor<8x32xbf16> to tensor<32x8xbf16>
  %y = ge.matmul %x, %t : (tensor<3x32xbf16>, tensor<32x8xbf16>) -> tensor<3x8xbf16>
  func.return %y : tensor<3x8xbf16>
}

// CHECK-LABEL: @bare_codes_are_decoded_along_their_rows
// CHECK:       %[[W:.+]] = ge.decode %q, {{.*}}group 32{{.*}} -> tensor<8x32xf32>
// CHECK-NEXT:  %[[T:.+]] = ge.transpose %[[W]]
// CHECK-NEXT:  ge.matmul %x, %[[T]]
func.func @bare_codes_are_decoded_along_their_rows(%x: tensor<3x32xf32>, %q: tensor<8x32xi8>) -> tensor<3x8xf32> {
  %t = ge.transpose %q axes [1, 0] : tensor<8x32xi8> to tensor<32x8xi8>
  %w = ge.cast %t : tensor<32x8xi8> to tensor<32x8xf32>
  %y = ge.matmul %x, %w : (tensor<3x32xf32>, tensor<32x8xf32>) -> tensor<3x8xf32>
  func.return %y : tensor<3x8xf32>
}

// CHECK-LABEL: @a_scale_for_each_element_is_left
// CHECK-NOT:   ge.decode
func.func @a_scale_for_each_element_is_left(%x: tensor<3x32xf32>, %q: tensor<32x8xi8>, %s: tensor<32x8xf32>) -> tensor<3x8xf32> {
  %f = ge.cast %q : tensor<32x8xi8> to tensor<32x8xf32>
  %w = ge.mul %f, %s : tensor<32x8xf32>
  %y = ge.matmul %x, %w : (tensor<3x32xf32>, tensor<32x8xf32>) -> tensor<3x8xf32>
  func.return %y : tensor<3x8xf32>
}

// CHECK-LABEL: @wider_integers_are_left
// CHECK-NOT:   ge.decode
func.func @wider_integers_are_left(%x: tensor<3x32xf32>, %q: tensor<32x8xi32>) -> tensor<3x8xf32> {
  %w = ge.cast %q : tensor<32x8xi32> to tensor<32x8xf32>
  %y = ge.matmul %x, %w : (tensor<3x32xf32>, tensor<32x8xf32>) -> tensor<3x8xf32>
  func.return %y : tensor<3x8xf32>
}

// CHECK-LABEL: @activations_are_left
// CHECK-NOT:   ge.decode
func.func @activations_are_left(%q: tensor<3x32xi8>, %w: tensor<32x8xf32>) -> tensor<3x8xf32> {
  %f = ge.cast %q : tensor<3x32xi8> to tensor<3x32xf32>
  %s = ge.constant 0.25 : tensor<3x32xf32>
  %x = ge.mul %f, %s : tensor<3x32xf32>
  %y = ge.matmul %x, %w : (tensor<3x32xf32>, tensor<32x8xf32>) -> tensor<3x8xf32>
  func.return %y : tensor<3x8xf32>
}

// CHECK-LABEL: @a_difference_that_rounds_is_left
// CHECK-NOT:   ge.decode
func.func @a_difference_that_rounds_is_left(%x: tensor<3x32xf32>, %q: tensor<32x8xi8>) -> tensor<3x8xf32> {
  %h = ge.cast %q : tensor<32x8xi8> to tensor<32x8xbf16>
  %z = ge.constant 0.375 : tensor<32x8xbf16>
  %d = ge.sub %h, %z : tensor<32x8xbf16>
  %f = ge.cast %d : tensor<32x8xbf16> to tensor<32x8xf32>
  %s = ge.constant 0.25 : tensor<32x8xf32>
  %w = ge.mul %f, %s : tensor<32x8xf32>
  %y = ge.matmul %x, %w : (tensor<3x32xf32>, tensor<32x8xf32>) -> tensor<3x8xf32>
  func.return %y : tensor<3x8xf32>
}
