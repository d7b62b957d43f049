// RUN: transroad-opt %s -p fuse | filecheck %s
// Which ops share a kernel. kernels.mlir shows what is in one.

ge.symbol "n" typical 8

!t = tensor<8x8xf32>
!column = tensor<8x1xf32>
!row = tensor<1x8xf32>

// CHECK-LABEL: func.func @a_chain_with_two_results
func.func @a_chain_with_two_results(%x: !t) -> (!t, !t) {
  %0 = ge.exp %x : !t
  %1 = ge.neg %0 : !t          // CHECK-NEXT: %{{.+}}, %{{.+}} = kernel.call
  func.return %0, %1 : !t, !t  // CHECK-NEXT: return
}

// CHECK-LABEL: func.func @dependent_reductions_of_one_row
func.func @dependent_reductions_of_one_row(%x: !t) -> !column {
  %0 = ge.max %x axes [1] : !t to !column
  %1 = ge.broadcast %0 : !column to !t
  %2 = ge.sub %x, %1 : !t
  %3 = ge.sum %2 axes [1] : !t to !column  // CHECK-NEXT: kernel.call
  func.return %3 : !column                 // CHECK-NEXT: return
}

// CHECK-LABEL: func.func @rows_and_then_columns_stay_apart
func.func @rows_and_then_columns_stay_apart(%x: !t) -> !row {
  %0 = ge.max %x axes [1] : !t to !column  // CHECK-NEXT: kernel.call @max
  %1 = ge.broadcast %0 : !column to !t
  %2 = ge.sub %x, %1 : !t
  %3 = ge.sum %2 axes [0] : !t to !row     // CHECK-NEXT: kernel.call @sum
  func.return %3 : !row
}

// CHECK-LABEL: func.func @a_matmul_takes_an_epilogue_but_no_prologue_or_reduction
func.func @a_matmul_takes_an_epilogue_but_no_prologue_or_reduction(%x: !t) -> !column {
  %0 = ge.abs %x : !t                      // CHECK-NEXT: kernel.call @abs
  %1 = ge.matmul %0, %x : !t               // CHECK-NEXT: kernel.call @matmul
  %2 = ge.tanh %1 : !t
  %3 = ge.sum %2 axes [1] : !t to !column  // CHECK-NEXT: kernel.call @sum
  func.return %3 : !column                 // CHECK-NEXT: return
}

// CHECK-LABEL: func.func @an_epilogue_cannot_read_another_element
func.func @an_epilogue_cannot_read_another_element(%x: !t) -> !t {
  %0 = ge.matmul %x, %x : !t  // CHECK-NEXT: kernel.call @matmul
  %1 = ge.transpose %0 axes [1, 0] : !t
  %2 = ge.add %0, %1 : !t     // CHECK-NEXT: kernel.call @add
  func.return %2 : !t
}

// CHECK-LABEL: func.func @joining_must_close_no_cycle
func.func @joining_must_close_no_cycle(%x: !t) -> !t {
  %0 = ge.sin %x : !t  // CHECK-NEXT: kernel.call @sin
  %1 = ge.library "aten.clone.default" %0 arguments "{\"args\": [{\"tensor\": 0}]}" : !t  // CHECK-NEXT: ge.library
  %2 = ge.mul %0, %1 : !t  // CHECK-NEXT: kernel.call @mul
  func.return %2 : !t
}

// CHECK-LABEL: func.func @equal_kernels_are_defined_once
func.func @equal_kernels_are_defined_once(%x: !t, %y: tensor<64xf32>) -> (!t, tensor<64xf32>) {
  %0 = ge.erf %x : !t              // CHECK-NEXT: kernel.call @erf %x
  %1 = ge.erf %y : tensor<64xf32>  // CHECK-NEXT: kernel.call @erf %y
  func.return %0, %1 : !t, tensor<64xf32>
}

// CHECK-LABEL: func.func @the_sign_of_a_zero_tells_kernels_apart
func.func @the_sign_of_a_zero_tells_kernels_apart() -> (!t, !t) {
  %0 = ge.constant 0.0 : !t   // CHECK-NEXT: kernel.call @constant :
  %1 = ge.constant -0.0 : !t  // CHECK-NEXT: kernel.call @constant_1 :
  func.return %0, %1 : !t, !t
}

// CHECK-LABEL: func.func @a_slice_leaves_its_condition
func.func @a_slice_leaves_its_condition(%x: tensor<?xf32, #ge.sizes<n>>) -> tensor<3xf32> {
  %0 = ge.slice %x starts [1] steps [1] : tensor<?xf32, #ge.sizes<n>> to tensor<3xf32>
  func.return %0 : tensor<3xf32>  // CHECK-NEXT: ge.require [n - 4]
}

// CHECK-LABEL: func.func @reductions_of_the_same_rows_share_a_pass
func.func @reductions_of_the_same_rows_share_a_pass(%x: !t) -> (!column, !column) {
  %0 = ge.min %x axes [1] : !t to !column
  %1 = ge.max %x axes [1] : !t to !column  // CHECK-NEXT: %{{.+}}, %{{.+}} = kernel.call
  func.return %0, %1 : !column, !column    // CHECK-NEXT: return
}

// CHECK-LABEL: func.func @those_of_other_axes_or_tensors_do_not
func.func @those_of_other_axes_or_tensors_do_not(%x: !t, %y: !t) -> (!column, !row, !column) {
  %0 = ge.min %x axes [1] : !t to !column  // CHECK-NEXT: kernel.call @min
  %1 = ge.max %x axes [0] : !t to !row     // CHECK-NEXT: kernel.call @max
  %2 = ge.sum %y axes [1] : !t to !column  // CHECK-NEXT: kernel.call @sum
  func.return %0, %1, %2 : !column, !row, !column
}

!bytes = tensor<8x8xi8>
!sums = tensor<8x8xi32>

// CHECK-LABEL: func.func @an_integer_product_stores_its_bytes
func.func @an_integer_product_stores_its_bytes(%x: !bytes) -> tensor<8x1xi8> {
  // CHECK-NEXT: kernel.call @matmul{{.*}} : tensor<8x8xi8>{{$}}
  %0 = ge.matmul %x, %x : (!bytes, !bytes) -> !sums
  %1 = ge.cast %0 : !sums to !bytes
  %2 = ge.max %1 axes [1] : !bytes to tensor<8x1xi8>  // CHECK-NEXT: kernel.call @max
  func.return %2 : tensor<8x1xi8>
}

// CHECK-LABEL: func.func @a_wider_cast_is_left_to_its_user
func.func @a_wider_cast_is_left_to_its_user(%x: !bytes) -> !column {
  // CHECK-NEXT: kernel.call @matmul{{.*}} to tensor<8x8xi32>
  %0 = ge.matmul %x, %x : (!bytes, !bytes) -> !sums
  %1 = ge.cast %0 : !sums to !t
  %2 = ge.max %1 axes [1] : !t to !column
  func.return %2 : !column
}

// CHECK-LABEL: func.func @a_window_on_a_constant_reads_no_memory
func.func @a_window_on_a_constant_reads_no_memory() -> tensor<10x8xf32> {
  %0 = ge.constant 1.0 : !t
  %1 = ge.window %0 at [d0 - 1, d1] fill 0.0 : !t to tensor<10x8xf32>  // CHECK-NEXT: kernel.call
  func.return %1 : tensor<10x8xf32>                                    // CHECK-NEXT: return
}
