// RUN: transroad-opt %s -p narrow-precision,derive-variables | filecheck %s

!t = tensor<8x8xf32>
!h = tensor<8x8xf16>

// CHECK: ge.derived @w.derived : tensor<8x8xbf16>
ge.variable @w : !t trained

// CHECK-LABEL: @an_update_writes_the_twin_too
// CHECK:       ge.cast %x : tensor<8x8xf32> to tensor<8x8xbf16>
// CHECK:       ge.matmul {{.*}} : (tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8xf32>
// CHECK:       ge.assign %r, %new
// CHECK-NEXT:  %shadow = ge.cast %new
// CHECK-NEXT:  ge.ref @w.derived
// CHECK-NEXT:  ge.assign %{{\w+}}, %shadow
func.func @an_update_writes_the_twin_too(%x: !t) {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %y = ge.matmul %x, %w : !t
  %new = ge.sub %w, %y : !t
  ge.assign %r, %new : !t
  func.return
}

// CHECK-LABEL: @other_dtypes_and_other_ops_are_left
// CHECK-NOT:   ge.cast
// CHECK:       func.return
func.func @other_dtypes_and_other_ops_are_left(%x: !t, %h: !h) -> (!t, !h) {
  %y = ge.mul %x, %x : !t
  %z = ge.matmul %h, %h : !h
  func.return %y, %z : !t, !h
}

// CHECK-LABEL: @marked_and_outer_products_are_left
// CHECK-NOT:   ge.cast
// CHECK:       func.return
func.func @marked_and_outer_products_are_left(%x: !t, %column: tensor<8x1xf32>, %row: tensor<1x8xf32>) -> (!t, !t) {
  %y = ge.matmul %x, %x keeps_precision : !t
  %z = ge.matmul %column, %row : (tensor<8x1xf32>, tensor<1x8xf32>) -> !t
  func.return %y, %z : !t, !t
}
