// RUN: transroad-opt %s -p 'assign-layouts{panel-width=16 pairs=true}' | filecheck %s
// RUN: transroad-opt %s -p assign-layouts | filecheck %s --check-prefix=MATRIX

!even = tensor<20x16xbf16>
!odd = tensor<21x16xbf16>
!filter = tensor<16x4x9xf32>

ge.variable @even : !even
ge.variable @odd : !odd
ge.variable @filter : !filter

// CHECK-LABEL: @rows_of_bfloat16_are_paired
// CHECK:       ge.transdata {{.*}} d0 floordiv 2, d1 mod 16, d0 mod 2>
func.func @rows_of_bfloat16_are_paired(%x: tensor<3x20xbf16>) -> tensor<3x16xbf16> {
  %ref = ge.ref @even : !ge.ref<!even>
  %w = ge.read %ref : !even
  %y = ge.matmul %x, %w : (tensor<3x20xbf16>, !even) -> tensor<3x16xbf16>
  func.return %y : tensor<3x16xbf16>
}

// CHECK-LABEL: @an_odd_number_of_rows_is_not
// CHECK-NOT:   mod 2
func.func @an_odd_number_of_rows_is_not(%x: tensor<3x21xbf16>) -> tensor<3x16xbf16> {
  %ref = ge.ref @odd : !ge.ref<!odd>
  %w = ge.read %ref : !odd
  %y = ge.matmul %x, %w : (tensor<3x21xbf16>, !odd) -> tensor<3x16xbf16>
  func.return %y : tensor<3x16xbf16>
}

// CHECK-LABEL:  @without_panels_a_filter_lies_as_a_matrix
// MATRIX-NOT:   ge.transdata
// MATRIX-LABEL: @without_panels_a_filter_lies_as_a_matrix
// MATRIX:       ge.transdata %w {{.*}} #ge.layout<d0, d2, d1>
func.func @without_panels_a_filter_lies_as_a_matrix(%x: tensor<3x36xf32>) -> tensor<3x16xf32> {
  %ref = ge.ref @filter : !ge.ref<!filter>
  %w = ge.read %ref : !filter
  %taps_first = ge.transpose %w axes [0, 2, 1] : !filter to tensor<16x9x4xf32>
  %rows = ge.reshape %taps_first : tensor<16x9x4xf32> to tensor<16x36xf32>
  %columns = ge.transpose %rows axes [1, 0] : tensor<16x36xf32> to tensor<36x16xf32>
  %y = ge.matmul %x, %columns : (tensor<3x36xf32>, tensor<36x16xf32>) -> tensor<3x16xf32>
  func.return %y : tensor<3x16xf32>
}

ge.variable @unsigned : tensor<20x16xui8>

// CHECK-LABEL: @what_is_computed_from_a_weight_is_packed
// CHECK:       ge.transdata %w {{.*}} d0 floordiv 4, d1 mod 16, d0 mod 4>
func.func @what_is_computed_from_a_weight_is_packed(%x: tensor<3x20xi8>) -> tensor<3x16xi32> {
  %ref = ge.ref @unsigned : !ge.ref<tensor<20x16xui8>>
  %codes = ge.read %ref : tensor<20x16xui8>
  %w = ge.cast %codes : tensor<20x16xui8> to tensor<20x16xi8>
  %y = ge.matmul %x, %w : (tensor<3x20xi8>, tensor<20x16xi8>) -> tensor<3x16xi32>
  func.return %y : tensor<3x16xi32>
}

// CHECK-LABEL: @what_is_computed_from_an_input_is_not
// CHECK-NOT:   ge.transdata
func.func @what_is_computed_from_an_input_is_not(%x: tensor<3x20xi8>, %codes: tensor<20x16xui8>) -> tensor<3x16xi32> {
  %w = ge.cast %codes : tensor<20x16xui8> to tensor<20x16xi8>
  %y = ge.matmul %x, %w : (tensor<3x20xi8>, tensor<20x16xi8>) -> tensor<3x16xi32>
  func.return %y : tensor<3x16xi32>
}
