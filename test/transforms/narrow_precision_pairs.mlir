// RUN: transroad-opt %s -p 'narrow-precision{pairs=true}' | filecheck %s

!panels = tensor<8x32xf32, #ge.layout<d1 floordiv 16, d0, d1 mod 16>>

ge.variable @w : !panels
ge.variable @bias : tensor<32xf32>

// CHECK-LABEL: @panels_are_narrowed_in_pairs
// CHECK:       ge.cast %w : {{.*}} to tensor<8x32xbf16, #ge.layout<d1 floordiv 16, d0 floordiv 2, d1 mod 16, d0 mod 2>>
func.func @panels_are_narrowed_in_pairs(%x: tensor<4x8xf32>) -> tensor<4x32xf32> {
  %r = ge.ref @w : !ge.ref<!panels>
  %w = ge.read %r : !panels
  %y = ge.matmul %x, %w : (tensor<4x8xf32>, !panels) -> tensor<4x32xf32>
  func.return %y : tensor<4x32xf32>
}

// CHECK-LABEL: @a_vector_has_no_pairs
// CHECK:       ge.cast %bias : tensor<32xf32> to tensor<32xbf16>
func.func @a_vector_has_no_pairs() -> tensor<32xbf16> {
  %r = ge.ref @bias : !ge.ref<tensor<32xf32>>
  %bias = ge.read %r : tensor<32xf32>
  %narrow = ge.cast %bias : tensor<32xf32> to tensor<32xbf16>
  %y = ge.neg %narrow : tensor<32xbf16>
  func.return %y : tensor<32xbf16>
}
