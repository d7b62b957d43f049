// RUN: transroad-opt %s -p fuse | filecheck %s
// Which values are computed again, and not kept until a much later use.

!t = tensor<8x8xf32>

// CHECK-LABEL: func.func @what_follows_from_a_live_value_is_computed_again(
// CHECK-NEXT:  %h0 = kernel.call
// CHECK:       %y = kernel.call {{[^ ]*}} %h3, %w, %x :
func.func @what_follows_from_a_live_value_is_computed_again(%x: !t, %w: !t) -> !t {
  %gate = ge.tanh %x : !t
  %h0 = ge.mul %gate, %x : !t
  %h1 = ge.matmul %h0, %w : !t
  %h2 = ge.matmul %h1, %w : !t
  %h3 = ge.matmul %h2, %w : !t
  %h4 = ge.matmul %h3, %w : !t
  %slope = ge.mul %h4, %gate : !t
  %y = ge.mul %slope, %x : !t
  func.return %y : !t
}

// CHECK-LABEL: func.func @a_short_life_is_kept(
// CHECK-NEXT:  %gate, %h0 = kernel.call
func.func @a_short_life_is_kept(%x: !t, %w: !t) -> !t {
  %gate = ge.tanh %x : !t
  %h0 = ge.mul %gate, %x : !t
  %h1 = ge.matmul %h0, %w : !t
  %h2 = ge.matmul %h1, %w : !t
  %h3 = ge.matmul %h2, %w : !t
  %slope = ge.mul %h3, %gate : !t
  %y = ge.mul %slope, %x : !t
  func.return %y : !t
}

// CHECK-LABEL: func.func @a_source_is_not_kept_longer_for_it(
// CHECK-NEXT:  %gate, %h0 = kernel.call
func.func @a_source_is_not_kept_longer_for_it(%x: !t, %w: !t) -> !t {
  %gate = ge.tanh %x : !t
  %h0 = ge.mul %gate, %x : !t
  %h1 = ge.matmul %h0, %w : !t
  %h2 = ge.matmul %h1, %w : !t
  %h3 = ge.matmul %h2, %w : !t
  %h4 = ge.matmul %h3, %w : !t
  %slope = ge.mul %h4, %gate : !t
  %y = ge.mul %slope, %w : !t
  func.return %y : !t
}

// CHECK-LABEL: func.func @what_has_two_sources_is_kept(
// CHECK-NEXT:  %gate, %h0 = kernel.call
func.func @what_has_two_sources_is_kept(%x: !t, %w: !t) -> !t {
  %gate = ge.add %x, %w : !t
  %h0 = ge.mul %gate, %x : !t
  %h1 = ge.matmul %h0, %w : !t
  %h2 = ge.matmul %h1, %w : !t
  %h3 = ge.matmul %h2, %w : !t
  %h4 = ge.matmul %h3, %w : !t
  %slope = ge.mul %h4, %gate : !t
  %y = ge.mul %slope, %x : !t
  func.return %y : !t
}
