// RUN: transroad-opt %s -p orient-matmuls | filecheck %s

!a = tensor<32x8xf32>
!b = tensor<8x48xf32>
!c = tensor<32x48xf32>
!down = tensor<32x48xf32, #ge.layout<d1, d0>>

// CHECK-LABEL: @a_product_that_is_stored_by_columns_is_turned
// CHECK:       ge.matmul {{.*}} -> tensor<48x32xf32>
// CHECK-NEXT:  ge.transpose
func.func @a_product_that_is_stored_by_columns_is_turned(%a: !a, %b: !b, %w: !ge.ref<!down>) {
  %c = ge.matmul %a, %b : (!a, !b) -> !c
  %d = ge.neg %c : !c
  ge.assign %w, %d : !c
  func.return
}

// CHECK-LABEL: @one_that_is_stored_by_rows_is_not
// CHECK-NEXT:  ge.matmul %a, %b
func.func @one_that_is_stored_by_rows_is_not(%a: !a, %b: !b, %w: !ge.ref<!c>) {
  %c = ge.matmul %a, %b : (!a, !b) -> !c
  ge.assign %w, %c : !c
  func.return
}
