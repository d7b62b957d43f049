// RUN: transroad-opt %s -p follow-updates | filecheck %s

!plain = tensor<4x6xf32>
!columns = tensor<4x6xf32, #ge.layout<d1, d0>>

// CHECK-LABEL: @a_gradient_is_laid_out_as_its_variable
// CHECK:       ge.neg %x : tensor<4x6xf32>{{$}}
func.func @a_gradient_is_laid_out_as_its_variable(%w: !ge.ref<!plain>, %x: !plain) {
  %gradient = ge.neg %x : (!plain) -> !columns
  %new = ge.add %gradient, %x : (!columns, !plain) -> !plain
  ge.assign %w, %new : !plain
  func.return
}

// CHECK-LABEL: @what_a_product_reads_too_is_left
// CHECK:       ge.neg %x {{.*}} #ge.layout<d1, d0>>
func.func @what_a_product_reads_too_is_left(%w: !ge.ref<!plain>, %x: !plain, %y: tensor<6x2xf32>) -> tensor<4x2xf32> {
  %gradient = ge.neg %x : (!plain) -> !columns
  %new = ge.add %gradient, %x : (!columns, !plain) -> !plain
  ge.assign %w, %new : !plain
  %z = ge.matmul %gradient, %y : (!columns, tensor<6x2xf32>) -> tensor<4x2xf32>
  func.return %z : tensor<4x2xf32>
}
