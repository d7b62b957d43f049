// RUN: transroad-opt %s -p fuse,lower-to-tasks,resolve-aliases -o %t
// RUN: transroad-opt %t -p 'hoist-launches{most-bytes=64}' | filecheck %s

!t = tensor<8x8xf32>
!v = tensor<8xf32>

// CHECK-LABEL: @a_folded_scale_goes_first
// CHECK:       task.launch @rsqrt
// CHECK:       task.launch @matmul
// CHECK:       task.launch @matmul
func.func @a_folded_scale_goes_first(%w: !t, %variance: !v) -> !t {
  %a = ge.matmul %w, %w : !t
  %scale = ge.rsqrt %variance : !v
  %scales = ge.broadcast %scale : !v to !t
  %b = ge.matmul %a, %w : !t
  %y = ge.mul %b, %scales : !t
  func.return %y : !t
}

// CHECK-LABEL: @a_large_one_stays
// CHECK:       task.launch @matmul
// CHECK:       task.launch @exp
func.func @a_large_one_stays(%w: !t) -> (!t, !t) {
  %a = ge.matmul %w, %w : !t
  %b = ge.exp %w : !t
  func.return %a, %b : !t, !t
}

// CHECK-LABEL: @one_that_reads_an_earlier_write_stays
// CHECK:       task.launch {{.*}} -> %state
// CHECK:       task.launch {{.*}} %state -> %scale
func.func @one_that_reads_an_earlier_write_stays(%w: !t, %state: !ge.ref<!v>) -> !v {
  %sums = ge.sum %w axes [1] : !t to tensor<8x1xf32>
  %new = ge.reshape %sums : tensor<8x1xf32> to !v
  ge.assign %state, %new : !v
  %read = ge.read %state : !v
  %scale = ge.rsqrt %read : !v
  func.return %scale : !v
}

// CHECK-LABEL: @one_that_may_fail_stays
// CHECK:       task.launch @matmul
// CHECK:       task.launch @gather
func.func @one_that_may_fail_stays(%w: !t, %x: !v, %i: tensor<8xi64>) -> (!t, !v) {
  %a = ge.matmul %w, %w : !t
  %b = ge.gather %x, %i at [i0] : (!v, tensor<8xi64>) -> !v
  func.return %a, %b : !t, !v
}
