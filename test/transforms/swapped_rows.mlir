// RUN: transroad-opt %s -p 'assign-layouts{panel-width=16 lanes=8 swapped-rows=16}' | filecheck %s

!w = tensor<384x384xf32>
ge.variable @w : !w

// CHECK-LABEL: @sixteen_rows_fill_a_swapped_tile
// CHECK-NOT:   ge.transdata
func.func @sixteen_rows_fill_a_swapped_tile(%x: tensor<16x384xf32>) -> tensor<16x384xf32> {
  %ref = ge.ref @w : !ge.ref<!w>
  %w = ge.read %ref : !w
  %t = ge.transpose %w axes [1, 0] : !w
  %y = ge.matmul %x, %t : (tensor<16x384xf32>, !w) -> tensor<16x384xf32>
  func.return %y : tensor<16x384xf32>
}

// CHECK-LABEL: @twelve_do_not
// CHECK:       ge.transdata
func.func @twelve_do_not(%x: tensor<12x384xf32>) -> tensor<12x384xf32> {
  %ref = ge.ref @w : !ge.ref<!w>
  %w = ge.read %ref : !w
  %t = ge.transpose %w axes [1, 0] : !w
  %y = ge.matmul %x, %t : (tensor<12x384xf32>, !w) -> tensor<12x384xf32>
  func.return %y : tensor<12x384xf32>
}
