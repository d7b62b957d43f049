// RUN: transroad-opt %s -p fuse,lower-to-tasks,resolve-aliases -o %t
// RUN: transroad-opt %t -p reuse-inputs | filecheck %s

!t = tensor<8x8xf32>

// CHECK: kernel.func @matmul_sum({{.*}} in_place

// CHECK-LABEL: @a_residual_takes_the_sum
// CHECK:       task.launch @matmul_sum %b, %w, %a -> %a
func.func @a_residual_takes_the_sum(%w: !t) -> !t {
  %a = ge.matmul %w, %w : !t
  %b = ge.matmul %a, %a : !t
  %product = ge.matmul %b, %w : !t
  %sum = ge.add %product, %a : !t
  %y = ge.matmul %sum, %w : !t
  func.return %y : !t
}

// CHECK-LABEL: @a_later_reader_keeps_it
// CHECK:       task.launch @matmul_sum %b, %w, %a -> %sum
func.func @a_later_reader_keeps_it(%w: !t) -> !t {
  %a = ge.matmul %w, %w : !t
  %b = ge.matmul %a, %a : !t
  %product = ge.matmul %b, %w : !t
  %sum = ge.add %product, %a : !t
  %y = ge.matmul %sum, %a : !t
  func.return %y : !t
}

// CHECK-LABEL: @an_operand_of_the_product_is_read_at_other_points
// CHECK:       task.launch {{.*}} -> %sum
func.func @an_operand_of_the_product_is_read_at_other_points(%w: !t) -> !t {
  %a = ge.matmul %w, %w : !t
  %product = ge.matmul %a, %w : !t
  %sum = ge.add %product, %a : !t
  %y = ge.matmul %sum, %w : !t
  func.return %y : !t
}
