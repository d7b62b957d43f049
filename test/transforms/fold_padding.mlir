// RUN: transroad-opt %s -p fold-padding | filecheck %s

!x = tensor<1x4x8xf32>
!edge = tensor<1x4x1xf32>
!padded = tensor<1x4x10xf32>
!w = tensor<4x4x3xf32>

// CHECK-LABEL: @zeros_before_a_convolution
// CHECK-NEXT:  ge.convolution %x, %w strides [1] padding [1]
func.func @zeros_before_a_convolution(%x: !x, %w: !w) -> !x {
  %zero = ge.constant 0.0 : !edge
  %padded = ge.concat %zero, %x, %zero axes [2] : (!edge, !x, !edge) -> !padded
  %y = ge.convolution %padded, %w strides [1] padding [0] dilations [1] : (!padded, !w) -> !x
  func.return %y : !x
}

// CHECK-LABEL: @other_numbers_stay
// CHECK:       ge.convolution %padded
func.func @other_numbers_stay(%x: !x, %w: !w) -> !x {
  %one = ge.constant 1.0 : !edge
  %padded = ge.concat %one, %x, %one axes [2] : (!edge, !x, !edge) -> !padded
  %y = ge.convolution %padded, %w strides [1] padding [0] dilations [1] : (!padded, !w) -> !x
  func.return %y : !x
}

// CHECK-LABEL: @a_copy_that_is_needed_anyway_is_used
// CHECK:       ge.convolution %padded
func.func @a_copy_that_is_needed_anyway_is_used(%x: !x, %w: !w) -> (!x, !padded) {
  %zero = ge.constant 0.0 : !edge
  %padded = ge.concat %zero, %x, %zero axes [2] : (!edge, !x, !edge) -> !padded
  %y = ge.convolution %padded, %w strides [1] padding [0] dilations [1] : (!padded, !w) -> !x
  func.return %y, %padded : !x, !padded
}

// CHECK-LABEL: @a_window_with_the_same_fill
// CHECK-NEXT:  ge.window %x at [d0, d1, d2 + 1] fill 1.0
func.func @a_window_with_the_same_fill(%x: !x) -> !x {
  %one = ge.constant 1.0 : !edge
  %padded = ge.concat %one, %x, %one axes [2] : (!edge, !x, !edge) -> !padded
  %y = ge.window %padded at [d0, d1, d2 + 2] fill 1.0 : !padded to !x
  func.return %y : !x
}

// CHECK-LABEL: @taps_that_only_meet_padding
// CHECK-NEXT:  ge.window {{.*}} to tensor<1x4x10xf32>
// CHECK:       ge.window {{.*}} to tensor<1x4x1000xf32>
func.func @taps_that_only_meet_padding(%x: !x) -> (!edge, !edge) {
  %zeros = ge.window %x at [d0, d1, d2 - 2] fill 0.0 : !x to tensor<1x4x1000xf32>
  %sum = ge.sum %zeros axes [2] : tensor<1x4x1000xf32> to !edge
  %ones = ge.window %x at [d0, d1, d2 - 2] fill 1.0 : !x to tensor<1x4x1000xf32>
  %counted = ge.sum %ones axes [2] : tensor<1x4x1000xf32> to !edge
  func.return %sum, %counted : !edge, !edge
}
