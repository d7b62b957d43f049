// RUN: transroad-opt %s -p fuse-transdata | filecheck %s

// Most of these are the situations that GraphEngine tests its transop passes on.

!t = tensor<2x17x4x4xf32>
!h = tensor<2x17x4x4xf16>
!c0 = tensor<2x17x4x4xf32, #ge.layout<NC1HWC0>>
!hc0 = tensor<2x17x4x4xf16, #ge.layout<NC1HWC0>>
!z = tensor<2x17x4x4xf32, #ge.layout<FRACTAL_Z>>
!last = tensor<2x4x4x17xf32>
!hlast = tensor<2x4x4x17xf16>
!flat = tensor<544xf32>

// CHECK-LABEL: @equal_conversions_merge
// CHECK-NEXT:  %[[Z:.+]] = ge.transdata %x
// CHECK-NEXT:  %[[C:.+]] = ge.transdata %x
// CHECK-NEXT:  func.return %[[Z]], %[[Z]], %[[C]], %[[C]]
func.func @equal_conversions_merge(%x: !t) -> (!z, !z, !c0, !c0) {
  %0 = ge.transdata %x : !t to !z
  %1 = ge.transdata %x : !t to !z
  %2 = ge.transdata %x : !t to !c0
  %3 = ge.transdata %x : !t to !c0
  func.return %0, %1, %2, %3 : !z, !z, !c0, !c0
}

// CHECK-LABEL: @equal_casts_and_views_merge
// CHECK-NEXT:  %[[C:.+]] = ge.cast %x
// CHECK-NEXT:  %[[R:.+]] = ge.reshape %x
// CHECK-NEXT:  %[[T:.+]] = ge.transpose %x
// CHECK-NEXT:  func.return %[[C]], %[[C]], %[[R]], %[[R]], %[[T]], %[[T]]
func.func @equal_casts_and_views_merge(%x: !t) -> (!h, !h, !flat, !flat, !last, !last) {
  %0 = ge.cast %x : !t to !h
  %1 = ge.cast %x : !t to !h
  %2 = ge.reshape %x : !t to !flat
  %3 = ge.reshape %x : !t to !flat
  %4 = ge.transpose %x axes [0, 2, 3, 1] : !t to !last
  %5 = ge.transpose %x axes [0, 2, 3, 1] : !t to !last
  func.return %0, %1, %2, %3, %4, %5 : !h, !h, !flat, !flat, !last, !last
}

// CHECK-LABEL: @transposes_to_one_shape_may_differ
// CHECK-NEXT:  ge.transpose %x axes [0, 2, 3, 1]
// CHECK-NEXT:  ge.transpose %x axes [0, 3, 2, 1]
func.func @transposes_to_one_shape_may_differ(%x: !t) -> (!last, !last) {
  %0 = ge.transpose %x axes [0, 2, 3, 1] : !t to !last
  %1 = ge.transpose %x axes [0, 3, 2, 1] : !t to !last
  func.return %0, %1 : !last, !last
}

// CHECK-LABEL: @only_the_equal_pair_merges
// CHECK-NEXT:  %[[H:.+]] = ge.cast %x
// CHECK-NEXT:  %[[C:.+]] = ge.transdata %x
// CHECK-NEXT:  %[[O:.+]] = ge.transdata %[[H]]
// CHECK-NEXT:  func.return %[[H]], %[[C]], %[[C]], %[[O]]
func.func @only_the_equal_pair_merges(%x: !t) -> (!h, !c0, !c0, !hc0) {
  %0 = ge.cast %x : !t to !h
  %1 = ge.transdata %x : !t to !c0
  %2 = ge.transdata %x : !t to !c0
  %3 = ge.transdata %0 : !h to !hc0
  func.return %0, %1, %2, %3 : !h, !c0, !c0, !hc0
}

// CHECK-LABEL: @reshapes_of_different_data_stay_apart
// CHECK-NEXT:  ge.reshape %x
// CHECK-NEXT:  ge.reshape %y
func.func @reshapes_of_different_data_stay_apart(%x: !t, %y: !t) -> (!flat, !flat) {
  %0 = ge.reshape %x : !t to !flat
  %1 = ge.reshape %y : !t to !flat
  func.return %0, %1 : !flat, !flat
}

// CHECK-LABEL: @casts_of_two_results_of_one_op_stay_apart
// CHECK:       ge.cast %a
// CHECK-NEXT:  ge.cast %b
func.func @casts_of_two_results_of_one_op_stay_apart(%x: !t) -> (!h, !h) {
  %a, %b = "ge.library"(%x) <{operator = "aten.aminmax.default", arguments = "{}"}> : (!t) -> (!t, !t)
  %0 = ge.cast %a : !t to !h
  %1 = ge.cast %b : !t to !h
  func.return %0, %1 : !h, !h
}

// GraphEngine removes both casts, which changes the result.
// CHECK-LABEL: @a_pair_of_casts_that_rounds_stays
// CHECK-NEXT:  ge.cast
// CHECK-NEXT:  ge.cast
func.func @a_pair_of_casts_that_rounds_stays(%x: !t) -> !t {
  %0 = ge.cast %x : !t to !h
  %1 = ge.cast %0 : !h to !t
  %2 = ge.neg %1 : !t
  func.return %2 : !t
}

// CHECK-LABEL: @also_around_a_transpose
// CHECK-NEXT:  ge.cast
// CHECK-NEXT:  ge.transpose
// CHECK-NEXT:  ge.cast
func.func @also_around_a_transpose(%x: !t) -> !last {
  %0 = ge.cast %x : !t to !h
  %1 = ge.transpose %0 axes [0, 2, 3, 1] : !h to !hlast
  %2 = ge.cast %1 : !hlast to !last
  func.return %2 : !last
}

// CHECK-LABEL: @inverse_pairs_cancel
// CHECK-NEXT:  ge.neg %x
// CHECK-NEXT:  func.return
func.func @inverse_pairs_cancel(%x: !t) -> !t {
  %0 = ge.transpose %x axes [0, 2, 3, 1] : !t to !last
  %1 = ge.transpose %0 axes [0, 3, 1, 2] : !last to !t
  %2 = ge.transdata %1 : !t to !c0
  %3 = ge.transdata %2 : !c0 to !t
  %4 = ge.neg %3 : !t
  func.return %4 : !t
}

// GraphEngine drops the reshape. Here shapes are logical, so it stays, and costs no kernel.
// CHECK-LABEL: @a_lone_reshape_stays
// CHECK-NEXT:  ge.reshape %x
func.func @a_lone_reshape_stays(%x: !t) -> !flat {
  %0 = ge.reshape %x : !t to !flat
  %1 = ge.neg %0 : !flat
  func.return %1 : !flat
}

// CHECK-LABEL: @pairs_cancel_on_each_path_of_a_tree
// CHECK-NEXT:  %[[WIDE:.+]] = ge.cast %x
// CHECK-NEXT:  %[[LAST:.+]] = ge.transpose %[[WIDE]]
// CHECK-NEXT:  %[[FLAT:.+]] = ge.reshape %[[LAST]]
// CHECK-NEXT:  func.return %[[WIDE]], %x, %[[LAST]], %[[WIDE]], %x, %[[FLAT]], %[[LAST]], %[[WIDE]], %x
func.func @pairs_cancel_on_each_path_of_a_tree(%x: !h) -> (!t, !h, !last, !t, !h, !flat, !last, !t, !h) {
  %0 = ge.cast %x : !h to !t
  %1 = ge.cast %0 : !t to !h
  %2 = ge.transpose %0 axes [0, 2, 3, 1] : !t to !last
  %3 = ge.transpose %2 axes [0, 3, 1, 2] : !last to !t
  %4 = ge.cast %3 : !t to !h
  %5 = ge.reshape %2 : !last to !flat
  %6 = ge.reshape %5 : !flat to !last
  %7 = ge.transpose %6 axes [0, 3, 1, 2] : !last to !t
  %8 = ge.cast %7 : !t to !h
  func.return %0, %1, %2, %3, %4, %5, %6, %7, %8 : !t, !h, !last, !t, !h, !flat, !last, !t, !h
}

// CHECK-LABEL: @a_chain_collapses
// CHECK-NEXT:  %[[Z:.+]] = ge.transdata %x
// CHECK-NEXT:  func.return %[[Z]]
func.func @a_chain_collapses(%x: !t) -> !z {
  %0 = ge.transdata %x : !t to !c0
  %1 = ge.transdata %0 : !c0 to !z
  func.return %1 : !z
}

// CHECK-LABEL: @a_pair_cancels_across_a_cast_and_elementwise_work
// CHECK-NEXT:  ge.cast %x
// CHECK-NEXT:  ge.exp
// CHECK-NEXT:  func.return
func.func @a_pair_cancels_across_a_cast_and_elementwise_work(%x: !c0) -> !hc0 {
  %0 = ge.transdata %x : !c0 to !t
  %1 = ge.cast %0 : !t to !h
  %2 = ge.exp %1 : !h
  %3 = ge.transdata %2 : !h to !hc0
  func.return %3 : !hc0
}

// CHECK-LABEL: @a_pair_cancels_across_reshapes
// CHECK-NEXT:  func.return %x
func.func @a_pair_cancels_across_reshapes(%x: !c0) -> !c0 {
  %0 = ge.transdata %x : !c0 to !t
  %1 = ge.reshape %0 : !t to !flat
  %2 = ge.reshape %1 : !flat to !t
  %3 = ge.transdata %2 : !t to !c0
  func.return %3 : !c0
}

// CHECK-LABEL: @work_with_another_user_keeps_its_layout
// CHECK-NEXT:  ge.exp %x : tensor<2x17x4x4xf32>{{$}}
// CHECK-NEXT:  ge.transdata
func.func @work_with_another_user_keeps_its_layout(%x: !t) -> (!t, !c0) {
  %0 = ge.exp %x : !t
  %1 = ge.transdata %0 : !t to !c0
  func.return %0, %1 : !t, !c0
}

// CHECK-LABEL: @a_transpose_joins_the_conversion
// CHECK-NEXT:  ge.transdata %x : {{.*}} #ge.layout<d0, d3 floordiv 16, d1, d2, d3 mod 16>
// CHECK-NEXT:  ge.transpose
// CHECK-NEXT:  func.return
func.func @a_transpose_joins_the_conversion(%x: !last) -> !c0 {
  %0 = ge.transpose %x axes [0, 3, 1, 2] : !last to !t
  %1 = ge.transdata %0 : !t to !c0
  func.return %1 : !c0
}
