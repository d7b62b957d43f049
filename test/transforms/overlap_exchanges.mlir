// RUN: transroad-opt %s -p lower-to-tasks -o %t
// RUN: transroad-opt %t -p overlap-exchanges | filecheck %s

!t = tensor<4xf32>

// CHECK-LABEL: @used_after_a_fence
// CHECK:       task.all_reduce {{.*}} overlapped
func.func @used_after_a_fence(%a: !t) -> !t {
  %0 = ge.all_reduce "world" %a : !t
  ge.fence
  func.return %0 : !t
}

// CHECK-LABEL: @used_before_the_fence
// CHECK-NOT:   overlapped
func.func @used_before_the_fence(%a: !t) -> !t {
  %0 = ge.all_reduce "world" %a : !t
  %1 = ge.optimization_barrier %0 : !t
  ge.fence
  func.return %1 : !t
}

// CHECK-LABEL: @with_no_fence
// CHECK-NOT:   overlapped
func.func @with_no_fence(%a: !t) -> !t {
  %0 = ge.all_reduce "world" %a : !t
  func.return %0 : !t
}
