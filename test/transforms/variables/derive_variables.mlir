// RUN: transroad-opt %s -p derive-variables | filecheck %s

!t = tensor<8x8xf32>
!h = tensor<8x8xbf16>
!d = tensor<8x8xf64>
!many = tensor<9000x8x8xf32>
!packed = tensor<9000x8x8xf32, #ge.layout<d0, d2, d1>>

// CHECK:      ge.derived @a.derived : tensor<8x8xf32> sources [@a, @b] {
// CHECK-NEXT: ^bb0(%[[A:.+]]: tensor<8x8xf32>, %[[B:.+]]: tensor<8x8xf32>):
// CHECK-NEXT:   %root = ge.rsqrt %[[A]]
// CHECK-NEXT:   %scale = ge.mul %root, %[[B]]
// CHECK-NEXT:   ge.yield %scale
// CHECK:      ge.derived @b.derived : tensor<8x8xbf16> sources [@b] {
// CHECK-NOT:  ge.derived
ge.variable @a : !t
ge.variable @b : !t
ge.variable @written : !t
ge.variable @trained : !t trained

// CHECK-LABEL: @work_on_variables_alone_is_hoisted
// CHECK-NEXT:  ge.ref @a.derived
// CHECK-NEXT:  ge.read
// CHECK-NEXT:  ge.mul %x
func.func @work_on_variables_alone_is_hoisted(%x: !t) -> !t {
  %ra = ge.ref @a : !ge.ref<!t>
  %rb = ge.ref @b : !ge.ref<!t>
  %a = ge.read %ra : !t
  %b = ge.read %rb : !t
  %root = ge.rsqrt %a : !t
  %scale = ge.mul %root, %b : !t
  %y = ge.mul %x, %scale : !t
  func.return %y : !t
}

// CHECK-LABEL: @a_cast_for_a_matmul_is_kept
// CHECK-NEXT:  ge.ref @b.derived
func.func @a_cast_for_a_matmul_is_kept(%x: !h) -> !h {
  %r = ge.ref @b : !ge.ref<!t>
  %w = ge.read %r : !t
  %narrow = ge.cast %w : !t to !h
  %y = ge.matmul %x, %narrow : !h
  func.return %y : !h
}

// CHECK-LABEL: @a_widening_cast_is_left_to_the_load
// CHECK:       ge.cast
func.func @a_widening_cast_is_left_to_the_load(%x: !d) -> !d {
  %r = ge.ref @b : !ge.ref<!t>
  %w = ge.read %r : !t
  %wide = ge.cast %w : !t to !d
  %y = ge.add %x, %wide : !d
  func.return %y : !d
}

// CHECK-LABEL: @a_variable_that_is_written_is_not_a_source
// CHECK:       ge.exp
func.func @a_variable_that_is_written_is_not_a_source(%x: !t) -> !t {
  %r = ge.ref @written : !ge.ref<!t>
  %w = ge.read %r : !t
  %y = ge.exp %w : !t
  ge.assign %r, %x : !t
  func.return %y : !t
}

// CHECK-LABEL: @a_broadcast_is_not_stored
// CHECK:       ge.broadcast
// CHECK-NEXT:  ge.transdata
func.func @a_broadcast_is_not_stored(%x: !many) -> !many {
  %r = ge.ref @a : !ge.ref<!t>
  %w = ge.read %r : !t
  %many = ge.broadcast %w : !t to !many
  %packed = ge.transdata %many : !many to !packed
  %y = ge.matmul %x, %packed : (!many, !packed) -> !many
  func.return %y : !many
}

// CHECK-LABEL: @rows_are_not_a_source
// CHECK:       ge.rows
// CHECK:       ge.exp
func.func @rows_are_not_a_source() -> tensor<4x8xf32> {
  %r = ge.ref @a : !ge.ref<!t>
  %rows = ge.rows %r start [2] : !ge.ref<tensor<4x8xf32>>
  %w = ge.read %rows : tensor<4x8xf32>
  %y = ge.exp %w : tensor<4x8xf32>
  func.return %y : tensor<4x8xf32>
}

// CHECK-LABEL: @a_shadow_cannot_follow_an_assign_to_rows
// CHECK:       ge.cast
// CHECK-NEXT:  ge.matmul
func.func @a_shadow_cannot_follow_an_assign_to_rows(%x: !h, %new: tensor<4x8xf32>) -> !h {
  %r = ge.ref @trained : !ge.ref<!t>
  %w = ge.read %r : !t
  %narrow = ge.cast %w : !t to !h
  %y = ge.matmul %x, %narrow : !h
  %rows = ge.rows %r start [2] : !ge.ref<tensor<4x8xf32>>
  ge.assign %rows, %new : tensor<4x8xf32>
  func.return %y : !h
}
