// RUN: transroad-opt %s -p canonicalize | filecheck %s

!t = tensor<2x6xf32>

// CHECK-LABEL: @reshapes_merge
func.func @reshapes_merge(%x: !t) -> tensor<3x4xf32> {
  %0 = ge.reshape %x : !t to tensor<12xf32>
  %1 = ge.reshape %0 : tensor<12xf32> to tensor<3x4xf32>  // CHECK-NEXT: ge.reshape %x : tensor<2x6xf32> to tensor<3x4xf32>
  func.return %1 : tensor<3x4xf32>                        // CHECK-NEXT: return
}

// CHECK-LABEL: @transposes_compose
func.func @transposes_compose(%x: tensor<2x3x4xf32>) -> tensor<3x2x4xf32> {
  %0 = ge.transpose %x axes [1, 2, 0] : tensor<2x3x4xf32> to tensor<3x4x2xf32>
  %1 = ge.transpose %0 axes [0, 2, 1] : tensor<3x4x2xf32> to tensor<3x2x4xf32>  // CHECK-NEXT: ge.transpose %x axes [1, 0, 2]
  func.return %1 : tensor<3x2x4xf32>                                            // CHECK-NEXT: return
}

// CHECK-LABEL: @a_whole_slice_goes_but_a_reversal_stays
func.func @a_whole_slice_goes_but_a_reversal_stays(%x: !t) -> !t {
  %0 = ge.slice %x starts [0, 0] steps [1, 1] : !t
  %1 = ge.slice %0 starts [0, 5] steps [1, -1] : !t  // CHECK-NEXT: ge.slice %x starts [0, 5]
  func.return %1 : !t
}

// CHECK-LABEL: @empty_parts_go
func.func @empty_parts_go(%x: !t, %none: tensor<0x6xf32>) -> !t {
  %0 = ge.concat %none, %x axes [0] : (tensor<0x6xf32>, !t) -> !t
  func.return %0 : !t  // CHECK-NEXT: return %x
}

// CHECK-LABEL: @the_other_parts_stay
func.func @the_other_parts_stay(%x: !t, %none: tensor<0x6xf32>, %y: !t) -> tensor<4x6xf32> {
  // CHECK-NEXT: ge.concat %x, %y axes [0]
  %0 = ge.concat %x, %none, %y axes [0] : (!t, tensor<0x6xf32>, !t) -> tensor<4x6xf32>
  func.return %0 : tensor<4x6xf32>
}

// CHECK-LABEL: @an_exact_cast_cancels
func.func @an_exact_cast_cancels(%x: !t) -> !t {
  %0 = ge.cast %x : !t to tensor<2x6xf64>
  %1 = ge.cast %0 : tensor<2x6xf64> to !t
  func.return %1 : !t  // CHECK-NEXT: return %x
}

// CHECK-LABEL: @a_rounding_cast_stays
func.func @a_rounding_cast_stays(%x: !t) -> !t {
  %0 = ge.cast %x : !t to tensor<2x6xbf16>  // CHECK-NEXT: ge.cast
  %1 = ge.cast %0 : tensor<2x6xbf16> to !t  // CHECK-NEXT: ge.cast
  func.return %1 : !t
}

// CHECK-LABEL: @work_on_a_broadcast_is_done_once
func.func @work_on_a_broadcast_is_done_once(%row: tensor<1x6xf32>) -> !t {
  %0 = ge.broadcast %row : tensor<1x6xf32> to !t
  %1 = ge.exp %0 : !t  // CHECK-NEXT: %[[SMALL:.+]] = ge.exp %row : tensor<1x6xf32>
  func.return %1 : !t  // CHECK-NEXT: ge.broadcast %[[SMALL]]
}

// CHECK-LABEL: @a_repeated_index_is_looked_up_once
func.func @a_repeated_index_is_looked_up_once(%table: tensor<9xf32>, %ids: tensor<1x6xi64>) -> !t {
  %0 = ge.broadcast %ids : tensor<1x6xi64> to tensor<2x6xi64>
  %1 = ge.gather %table, %0 at [i0] : (tensor<9xf32>, tensor<2x6xi64>) -> !t  // CHECK-NEXT: ge.gather %table, %ids {{.*}} -> tensor<1x6xf32>
  func.return %1 : !t                                                         // CHECK-NEXT: ge.broadcast
}

// CHECK-LABEL: @an_unused_log_sum_exp_goes
func.func @an_unused_log_sum_exp_goes(%x: !t) -> !t {
  %y, %unused = ge.attention %x, %x, %x scale 0.5 causal : (!t, !t, !t) -> (!t, tensor<2xf32>)
  func.return %y : !t  // CHECK-NEXT: {{^ *}}%y = ge.attention %x, %x, %x scale 0.5 causal
}

// CHECK-LABEL: @a_result_keeps_its_layout
func.func @a_result_keeps_its_layout(%x: tensor<2x6xf32, #ge.layout<d1, d0>>) -> !t {
  %0 = ge.reshape %x : tensor<2x6xf32, #ge.layout<d1, d0>> to !t
  func.return %0 : !t  // CHECK-NEXT: ge.transdata %x : {{.*}} to tensor<2x6xf32>
}

// CHECK-LABEL: @reads_merge_but_not_across_an_assign
func.func @reads_merge_but_not_across_an_assign(%r: !ge.ref<!t>, %x: !t) -> (!t, !t, !t) {
  %old = ge.read %r : !t   // CHECK-NEXT: %old = ge.read
  %same = ge.read %r : !t
  ge.assign %r, %x : !t    // CHECK-NEXT: ge.assign
  %new = ge.read %r : !t   // CHECK-NEXT: %new = ge.read
  func.return %old, %same, %new : !t, !t, !t  // CHECK-NEXT: return %old, %old, %new
}

// CHECK-LABEL: @the_two_zeros_stay_apart
func.func @the_two_zeros_stay_apart() -> (!t, !t) {
  %plus = ge.constant 0.0 : !t
  %minus = ge.constant -0.0 : !t
  func.return %plus, %minus : !t, !t  // CHECK: return %plus, %minus
}

// CHECK-LABEL: @a_reduction_of_one_element_goes
// CHECK-NEXT:  %b = ge.max %x axes [0]
// CHECK-NEXT:  func.return %x, %b
func.func @a_reduction_of_one_element_goes(%x: tensor<4x1xf32>) -> (tensor<4x1xf32>, tensor<1x1xf32>) {
  %a = ge.max %x axes [1] : tensor<4x1xf32> to tensor<4x1xf32>
  %b = ge.max %x axes [0] : tensor<4x1xf32> to tensor<1x1xf32>
  func.return %a, %b : tensor<4x1xf32>, tensor<1x1xf32>
}

// CHECK-LABEL: @a_batch_by_one_matrix_is_one_product
// CHECK:       ge.matmul {{.*}} (tensor<6x4xf32>, tensor<4x5xf32>
// CHECK:       ge.matmul {{.*}} (tensor<3x2x4xf32>, tensor<3x4x5xf32>
func.func @a_batch_by_one_matrix_is_one_product(%x: tensor<3x2x4xf32>, %one: tensor<1x4x5xf32>, %each: tensor<3x4x1xf32>) -> (tensor<3x2x5xf32>, tensor<3x2x5xf32>) {
  %0 = ge.broadcast %one : tensor<1x4x5xf32> to tensor<3x4x5xf32>
  %a = ge.matmul %x, %0 : (tensor<3x2x4xf32>, tensor<3x4x5xf32>) -> tensor<3x2x5xf32>
  %1 = ge.broadcast %each : tensor<3x4x1xf32> to tensor<3x4x5xf32>
  %b = ge.matmul %x, %1 : (tensor<3x2x4xf32>, tensor<3x4x5xf32>) -> tensor<3x2x5xf32>
  func.return %a, %b : tensor<3x2x5xf32>, tensor<3x2x5xf32>
}

// CHECK-LABEL: @a_repeated_row_or_number_is_no_matrix
// CHECK:       ge.matmul {{.*}} (tensor<3x2x4xf32>, tensor<3x4x5xf32>
// CHECK:       ge.matmul {{.*}} (tensor<3x2x4xf32>, tensor<3x4x5xf32>
func.func @a_repeated_row_or_number_is_no_matrix(%x: tensor<3x2x4xf32>, %row: tensor<5xf32>, %number: tensor<f32>) -> (tensor<3x2x5xf32>, tensor<3x2x5xf32>) {
  %0 = ge.broadcast %row : tensor<5xf32> to tensor<3x4x5xf32>
  %a = ge.matmul %x, %0 : (tensor<3x2x4xf32>, tensor<3x4x5xf32>) -> tensor<3x2x5xf32>
  %1 = ge.broadcast %number : tensor<f32> to tensor<3x4x5xf32>
  %b = ge.matmul %x, %1 : (tensor<3x2x4xf32>, tensor<3x4x5xf32>) -> tensor<3x2x5xf32>
  func.return %a, %b : tensor<3x2x5xf32>, tensor<3x2x5xf32>
}

!rows = tensor<2x1xf32>
!places = tensor<2x1xi64>

// CHECK-LABEL: @one_update_in_each_row_of_zeros_is_a_comparison
// CHECK:       ge.gather
// CHECK:       ge.eq
// CHECK:       %a = ge.select
// CHECK:       %b = ge.scatter
// CHECK:       %c = ge.scatter
func.func @one_update_in_each_row_of_zeros_is_a_comparison(%x: !rows, %at: !places) -> (!t, !t, !t) {
  %zeros = ge.constant 0.0 : !t
  %ones = ge.constant 1.0 : !t
  %a = ge.scatter %zeros, %x, %at at [d0, i0] : (!t, !rows, !places) -> !t
  %b = ge.scatter %ones, %x, %at at [d0, i0] : (!t, !rows, !places) -> !t
  %c = ge.scatter %zeros, %x, %at at [0, i0] accumulate : (!t, !rows, !places) -> !t
  func.return %a, %b, %c : !t, !t, !t
}

// CHECK-LABEL: @nothing_is_shared_through_a_barrier
// CHECK:       %kept = ge.exp %x
// CHECK:       %again = ge.exp %late
func.func @nothing_is_shared_through_a_barrier(%x: !t) -> (!t, !t) {
  %kept = ge.exp %x : !t
  %late = ge.optimization_barrier %x : !t
  %again = ge.exp %late : !t
  func.return %kept, %again : !t, !t
}
