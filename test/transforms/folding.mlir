// RUN: transroad-opt %s -p canonicalize | filecheck %s

ge.symbol "n" typical 8

!f = tensor<4xf32>
!i = tensor<4xi64>
!b = tensor<4xi1>
!tiled = tensor<0xf32, #ge.layout<d0 floordiv 2, d0 mod 2>>

// CHECK-LABEL: @the_max_of_nothing
func.func @the_max_of_nothing(%x: tensor<0xf32>) -> tensor<1xf32> {
  %0 = ge.max %x axes [0] : tensor<0xf32> to tensor<1xf32>  // CHECK-NEXT: ge.constant -inf
  func.return %0 : tensor<1xf32>
}

// CHECK-LABEL: @views_and_arithmetic_of_an_index
func.func @views_and_arithmetic_of_an_index() -> !i {
  %0 = ge.index [d0] : tensor<9xi64>
  %1 = ge.slice %0 starts [1] steps [2] : tensor<9xi64> to !i
  %2 = ge.constant 3 : !i
  %3 = ge.mul %1, %2 : !i  // CHECK-NEXT: ge.index [6*d0 + 3]
  func.return %3 : !i      // CHECK-NEXT: return
}

// CHECK-LABEL: @arithmetic_that_may_wrap_stays
func.func @arithmetic_that_may_wrap_stays() -> !i {
  %0 = ge.index [d0] : !i
  %1 = ge.constant 4611686018427387904 : !i
  %2 = ge.mul %0, %1 : !i  // CHECK: ge.mul
  func.return %2 : !i
}

// CHECK-LABEL: @a_decided_comparison_picks_a_side
func.func @a_decided_comparison_picks_a_side(%x: !f, %y: !f) -> (!f, !f) {
  %index = ge.index [d0] : !i
  %three = ge.constant 3 : !i
  %always = ge.le %index, %three : (!i, !i) -> !b
  %mostly = ge.lt %index, %three : (!i, !i) -> !b
  %decided = ge.select %always, %x, %y : (!b, !f, !f) -> !f
  %open = ge.select %mostly, %x, %y : (!b, !f, !f) -> !f
  func.return %decided, %open : !f, !f  // CHECK: return %x, %open
}

// CHECK-LABEL: @times_one_goes_but_a_float_plus_zero_stays
func.func @times_one_goes_but_a_float_plus_zero_stays(%x: !f) -> !f {
  %one = ge.constant 1.0 : !f
  %zero = ge.constant 0.0 : !f
  %0 = ge.mul %one, %x : !f
  %1 = ge.add %0, %zero : !f  // CHECK: ge.add %x, %zero
  func.return %1 : !f
}

// CHECK-LABEL: @zero_is_neutral_only_on_the_right_of_a_sub
func.func @zero_is_neutral_only_on_the_right_of_a_sub(%x: !i) -> (!i, !i) {
  %zero = ge.constant 0 : !i
  %same = ge.sub %x, %zero : !i
  %negated = ge.sub %zero, %x : !i
  func.return %same, %negated : !i, !i  // CHECK: return %x, %negated
}

// CHECK-LABEL: @only_a_harmless_cast_of_a_constant_folds
func.func @only_a_harmless_cast_of_a_constant_folds() -> (!f, !f) {
  %small = ge.constant 7 : !i
  %0 = ge.cast %small : !i to !f  // CHECK-NEXT: ge.constant 7.0
  %tenth = ge.constant 0.1 : tensor<4xf16>
  %1 = ge.cast %tenth : tensor<4xf16> to !f  // CHECK: ge.cast
  func.return %0, %1 : !f, !f
}

// CHECK-LABEL: @an_index_in_range_needs_no_tensor
func.func @an_index_in_range_needs_no_tensor(%table: tensor<7xf32>) -> !f {
  %0 = ge.index [2*d0] : !i
  %1 = ge.gather %table, %0 at [i0] : (tensor<7xf32>, !i) -> !f  // CHECK-NEXT: ge.gather %table at [2*d0]
  func.return %1 : !f
}

// CHECK-LABEL: @an_index_that_may_leave_is_still_checked
func.func @an_index_that_may_leave_is_still_checked(%table: tensor<?xf32, #ge.sizes<n>>) -> !f {
  %0 = ge.index [d0] : !i
  %1 = ge.gather %table, %0 at [i0] : (tensor<?xf32, #ge.sizes<n>>, !i) -> !f  // CHECK: at [i0]
  func.return %1 : !f
}

// CHECK-LABEL: @an_empty_result_keeps_its_layout
func.func @an_empty_result_keeps_its_layout(%x: tensor<0xf32>) -> !tiled {
  %0 = ge.transdata %x : tensor<0xf32> to !tiled  // CHECK-NEXT: ge.transdata
  func.return %0 : !tiled
}
