// RUN: transroad-opt %s -p winograd | filecheck %s
// RUN: transroad-opt %s -p 'winograd{derives=false}' | filecheck %s --check-prefix=UNKEPT
// RUN: transroad-opt %s -p 'compile{target=avx2 winograd=true}' | filecheck %s --check-prefix=ASKED
// RUN: transroad-opt %s -p 'compile{target=avx2}' | filecheck %s --check-prefix=UNASKED

// ASKED:       kernel.func @matmul_winograd
// UNASKED-NOT: kernel.func @matmul_winograd

!x = tensor<8x64x28x28xf32>
!w = tensor<64x64x3x3xf32>
!deep = tensor<256x256x3x3xf32>

ge.variable @w : !w
ge.variable @deep : !deep

// CHECK-LABEL:  @many_positions_take_the_large_tile
// CHECK-NOT:    ge.convolution
// CHECK:        ge.matmul {{.*}} (tensor<36x392x64xf32>, tensor<36x64x64xf32>)
// CHECK-COUNT-2: ge.mix
func.func @many_positions_take_the_large_tile(%x: !x) -> !x {
  %ref = ge.ref @w : !ge.ref<!w>
  %w = ge.read %ref : !w
  %y = ge.convolution %x, %w strides [1, 1] padding [1, 1] dilations [1, 1] : (!x, !w) -> !x
  func.return %y : !x
}

// CHECK-LABEL:  @few_positions_pay_only_for_a_filter_that_is_kept
// CHECK:        ge.matmul {{.*}} (tensor<16x16x256xf32>, tensor<16x256x256xf32>)
// UNKEPT-LABEL: @few_positions_pay_only_for_a_filter_that_is_kept
// UNKEPT-NOT:   ge.mix
// UNKEPT:       func.return
func.func @few_positions_pay_only_for_a_filter_that_is_kept(%x: tensor<1x256x7x7xf32>) -> tensor<1x256x7x7xf32> {
  %ref = ge.ref @deep : !ge.ref<!deep>
  %w = ge.read %ref : !deep
  %y = ge.convolution %x, %w strides [1, 1] padding [1, 1] dilations [1, 1] : (tensor<1x256x7x7xf32>, !deep) -> tensor<1x256x7x7xf32>
  func.return %y : tensor<1x256x7x7xf32>
}

// CHECK-LABEL: @a_precise_one_is_left
// CHECK-NOT:   ge.mix
func.func @a_precise_one_is_left(%x: !x, %w: !w) -> !x {
  %y = ge.convolution %x, %w strides [1, 1] padding [1, 1] dilations [1, 1] precise : (!x, !w) -> !x
  func.return %y : !x
}

// CHECK-LABEL: @a_stride_or_a_dilation_is_left
// CHECK-NOT:   ge.mix
func.func @a_stride_or_a_dilation_is_left(%x: !x, %w: !w) -> (tensor<8x64x14x14xf32>, !x) {
  %y = ge.convolution %x, %w strides [2, 2] padding [1, 1] dilations [1, 1] : (!x, !w) -> tensor<8x64x14x14xf32>
  %z = ge.convolution %x, %w strides [1, 1] padding [2, 2] dilations [2, 2] : (!x, !w) -> !x
  func.return %y, %z : tensor<8x64x14x14xf32>, !x
}

// CHECK-LABEL: @few_channels_do_not_pay_for_the_transforms
// CHECK-NOT:   ge.mix
func.func @few_channels_do_not_pay_for_the_transforms(%x: tensor<8x3x28x28xf32>, %w: tensor<64x3x3x3xf32>) -> !x {
  %y = ge.convolution %x, %w strides [1, 1] padding [1, 1] dilations [1, 1] : (tensor<8x3x28x28xf32>, tensor<64x3x3x3xf32>) -> !x
  func.return %y : !x
}
