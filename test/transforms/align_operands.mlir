// RUN: transroad-opt %s -p 'expand-convolutions{in-place=false},align-operands{load-bytes=16}' | filecheck %s
// RUN: transroad-opt %s -p expand-convolutions -o %t
// RUN: transroad-opt %t -p align-operands | filecheck %s --check-prefix CPU

// CPU:     @three_channels_become_four
// CPU-NOT: ge.concat

// CHECK-LABEL: @three_channels_become_four
// CHECK:       ge.window {{.*}} to tensor<8x1026x4xbf16>
// CHECK:       ge.concat {{.*}} tensor<64x3x4xbf16>
// CHECK:       ge.matmul {{.*}} (tensor<8192x12xbf16>, tensor<12x64xbf16>)
func.func @three_channels_become_four(%x: tensor<8x3x1024xbf16>, %w: tensor<64x3x3xbf16>) -> tensor<8x64x1024xf32> {
  %y = ge.convolution %x, %w strides [1] padding [1] dilations [1] : (tensor<8x3x1024xbf16>, tensor<64x3x3xbf16>) -> tensor<8x64x1024xf32>
  func.return %y : tensor<8x64x1024xf32>
}

// CHECK-LABEL: @patches_that_are_aligned_keep_their_channels
// CHECK:       ge.matmul {{.*}} (tensor<2048x48xbf16>, tensor<48x64xbf16>)
func.func @patches_that_are_aligned_keep_their_channels(%x: tensor<8x3x4096xbf16>, %w: tensor<64x3x16xbf16>) -> tensor<8x64x256xf32> {
  %y = ge.convolution %x, %w strides [16] padding [0] dilations [1] : (tensor<8x3x4096xbf16>, tensor<64x3x16xbf16>) -> tensor<8x64x256xf32>
  func.return %y : tensor<8x64x256xf32>
}

// CHECK-LABEL: @a_filter_that_is_given_is_copied
// CHECK:       ge.concat {{.*}} tensor<64x1536xbf16>
// CHECK-NOT:   ge.concat
func.func @a_filter_that_is_given_is_copied(%x: tensor<1x512x64xbf16>, %w: tensor<64x512x3xbf16>) -> tensor<1x64x64xf32> {
  %y = ge.convolution %x, %w strides [1] padding [1] dilations [1] : (tensor<1x512x64xbf16>, tensor<64x512x3xbf16>) -> tensor<1x64x64xf32>
  func.return %y : tensor<1x64x64xf32>
}

// CHECK-LABEL: @odd_rows_are_stored_as_columns
// CHECK:       ge.concat {{.*}} tensor<1001x64xbf16>
// CHECK-NOT:   ge.concat
func.func @odd_rows_are_stored_as_columns(%a: tensor<64x1001xbf16>, %b: tensor<1001x256xbf16>) -> tensor<64x256xbf16> {
  %c = ge.matmul %a, %b : (tensor<64x1001xbf16>, tensor<1001x256xbf16>) -> tensor<64x256xbf16>
  func.return %c : tensor<64x256xbf16>
}

// CHECK-LABEL: @what_is_read_once_is_left
// CHECK-NEXT:  ge.matmul %a, %b
func.func @what_is_read_once_is_left(%a: tensor<4x4096xbf16>, %b: tensor<4096x1001xbf16>) -> tensor<4x1001xbf16> {
  %c = ge.matmul %a, %b : (tensor<4x4096xbf16>, tensor<4096x1001xbf16>) -> tensor<4x1001xbf16>
  func.return %c : tensor<4x1001xbf16>
}

// CHECK-LABEL: @float32_can_be_copied_asynchronously_as_it_is
// CHECK-NEXT:  ge.matmul %a, %b
func.func @float32_can_be_copied_asynchronously_as_it_is(%a: tensor<64x1001xf32>, %b: tensor<1001x256xf32>) -> tensor<64x256xf32> {
  %c = ge.matmul %a, %b : (tensor<64x1001xf32>, tensor<1001x256xf32>) -> tensor<64x256xf32>
  func.return %c : tensor<64x256xf32>
}
