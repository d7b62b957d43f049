// RUN: transroad-opt %s -p expand-convolutions,canonicalize | filecheck %s
// RUN: transroad-opt %s -p expand-convolutions | filecheck %s --check-prefix=ALONE

// ALONE:     ge.window
// ALONE:     ge.matmul
// ALONE-NOT: ge.convolution

// CHECK-LABEL: @a_matmul_of_a_window_with_channels_last
// CHECK: ge.transdata %x {{.*}} #ge.layout<d0, d2, d1>
// CHECK: ge.window {{.*}} at [d0, 2*d1 + d2 - 1, d3]
// CHECK: ge.matmul {{.*}} (tensor<4x48xf32>, tensor<48x5xf32>)
func.func @a_matmul_of_a_window_with_channels_last(%x: tensor<1x16x8xf32>, %w: tensor<5x16x3xf32>) -> tensor<1x5x4xf32> {
  %y = ge.convolution %x, %w strides [2] padding [1] dilations [1] : (tensor<1x16x8xf32>, tensor<5x16x3xf32>) -> tensor<1x5x4xf32>
  func.return %y : tensor<1x5x4xf32>
}

// CHECK-LABEL: @one_tap_needs_no_window
// CHECK-NOT: ge.window
// CHECK: ge.matmul
func.func @one_tap_needs_no_window(%x: tensor<2x16x8xf32>, %w: tensor<5x16x1xf32>) -> tensor<2x5x8xf32> {
  %y = ge.convolution %x, %w strides [1] padding [0] dilations [1] : (tensor<2x16x8xf32>, tensor<5x16x1xf32>) -> tensor<2x5x8xf32>
  func.return %y : tensor<2x5x8xf32>
}

// CHECK-LABEL: @depthwise_is_a_sum
// CHECK-NOT: ge.matmul
// CHECK: ge.sum
func.func @depthwise_is_a_sum(%x: tensor<1x16x8xf32>, %w: tensor<16x1x3xf32>) -> tensor<1x16x6xf32> {
  %y = ge.convolution %x, %w strides [1] padding [0] dilations [1] : (tensor<1x16x8xf32>, tensor<16x1x3xf32>) -> tensor<1x16x6xf32>
  func.return %y : tensor<1x16x6xf32>
}

// CHECK-LABEL: @a_long_filter_that_is_given_is_summed_in_stretches
// CHECK: ge.reshape {{.*}} to tensor<5x3x2x512xf32>
// CHECK: ge.matmul {{.*}} (tensor<6x3072xf32>, tensor<3072x5xf32>)
func.func @a_long_filter_that_is_given_is_summed_in_stretches(%x: tensor<1x1024x8xf32>, %w: tensor<5x1024x3xf32>) -> tensor<1x5x6xf32> {
  %y = ge.convolution %x, %w strides [1] padding [0] dilations [1] : (tensor<1x1024x8xf32>, tensor<5x1024x3xf32>) -> tensor<1x5x6xf32>
  func.return %y : tensor<1x5x6xf32>
}

// The even outputs have two taps and the odd ones one.
// CHECK-LABEL: @a_transposed_one_is_split_into_phases
// CHECK: ge.matmul {{.*}} (tensor<9x32xf32>, tensor<32x5xf32>)
// CHECK: ge.matmul {{.*}} (tensor<9x16xf32>, tensor<16x5xf32>)
func.func @a_transposed_one_is_split_into_phases(%x: tensor<1x16x8xf32>, %w: tensor<5x16x3xf32>) -> tensor<1x5x17xf32> {
  %y = ge.convolution %x, %w strides [2] padding [0] dilations [1] transposed : (tensor<1x16x8xf32>, tensor<5x16x3xf32>) -> tensor<1x5x17xf32>
  func.return %y : tensor<1x5x17xf32>
}

// CHECK-LABEL: @a_dilated_one_is_not
// CHECK: ge.matmul {{.*}} (tensor<19x48xf32>, tensor<48x5xf32>)
func.func @a_dilated_one_is_not(%x: tensor<1x16x8xf32>, %w: tensor<5x16x3xf32>) -> tensor<1x5x19xf32> {
  %y = ge.convolution %x, %w strides [2] padding [0] dilations [2] transposed : (tensor<1x16x8xf32>, tensor<5x16x3xf32>) -> tensor<1x5x19xf32>
  func.return %y : tensor<1x5x19xf32>
}

// CHECK-LABEL: @a_depthwise_one_leaves_long_rows_of_an_input_as_they_lie
// CHECK-NOT: ge.transdata %x
// CHECK: ge.sum
func.func @a_depthwise_one_leaves_long_rows_of_an_input_as_they_lie(%x: tensor<1x16x40xf32>, %w: tensor<16x1x3xf32>) -> tensor<1x16x38xf32> {
  %y = ge.convolution %x, %w strides [1] padding [0] dilations [1] : (tensor<1x16x40xf32>, tensor<16x1x3xf32>) -> tensor<1x16x38xf32>
  func.return %y : tensor<1x16x38xf32>
}

// CHECK-LABEL: @a_head_of_one_filter_is_a_sum
// CHECK-NOT: ge.matmul
// CHECK: ge.sum
func.func @a_head_of_one_filter_is_a_sum(%x: tensor<1x32x8xf32>, %w: tensor<1x32x3xf32>) -> tensor<1x1x8xf32> {
  %y = ge.convolution %x, %w strides [1] padding [1] dilations [1] : (tensor<1x32x8xf32>, tensor<1x32x3xf32>) -> tensor<1x1x8xf32>
  func.return %y : tensor<1x1x8xf32>
}

// CHECK-LABEL: @three_filters_are_a_matmul
// CHECK: ge.matmul
func.func @three_filters_are_a_matmul(%x: tensor<1x32x8xf32>, %w: tensor<3x32x3xf32>) -> tensor<1x3x8xf32> {
  %y = ge.convolution %x, %w strides [1] padding [1] dilations [1] : (tensor<1x32x8xf32>, tensor<3x32x3xf32>) -> tensor<1x3x8xf32>
  func.return %y : tensor<1x3x8xf32>
}
