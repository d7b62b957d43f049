// RUN: transroad-opt %s -p inline-calls | filecheck %s --check-prefix=INLINE
// RUN: transroad-opt %s -p fence-writes | filecheck %s --check-prefix=FENCE
// RUN: transroad-opt %s -p 'assign-layouts{panel_width=16},fuse-variables,derive-variables' | filecheck %s --check-prefix=PLAN
// RUN: not transroad-opt %s -p fuse,lower-to-tasks 2>&1 | filecheck %s --check-prefix=LEFT

// LEFT: a call is left

!x = tensor<8x32xf32>
!w = tensor<32x32xf32>

// What is decided for the callee's variables holds for their replacements, and for no others.
// PLAN-DAG: ge.variable @a.w : {{.*}} road [[ROAD:.*]] wanted
// PLAN-DAG: ge.variable @b.w : {{.*}} road [[ROAD]] wanted
// PLAN-DAG: ge.variable @c.w : {{[^ ]*$}}
// PLAN-DAG: ge.derived @a.bias.derived : {{.*}} sources [@a.bias]
// PLAN-DAG: ge.derived @b.bias.derived : {{.*}} sources [@b.bias]
ge.variable @a.w : !w
ge.variable @a.bias : !x
ge.variable @b.w : !w
ge.variable @b.bias : !x
ge.variable @c.w : !w

// INLINE-LABEL: @fenced
// INLINE:       ge.ref @a.w
// INLINE:       ge.ref @a.bias
// INLINE:       ge.assign %first, %[[ONE:.+]] :
// INLINE:       ge.ref @b.w
// INLINE:       ge.matmul %[[ONE]],
// INLINE:       ge.ref @b.bias
// INLINE:       ge.assign %second, %[[TWO:.+]] :
// INLINE-NEXT:  func.return %[[TWO]]
// FENCE-LABEL:  @fenced
// FENCE-COUNT-2: ge.call @layer
func.func @fenced(%x: !x, %first: !ge.ref<!x>, %second: !ge.ref<!x>) -> !x {
  ge.fence
  %0 = ge.call @layer %x, %first replacing "a." by "a." : (!x, !ge.ref<!x>) -> !x
  %1 = ge.call @layer %0, %second replacing "a." by "b." : (!x, !ge.ref<!x>) -> !x
  func.return %1 : !x
}

// Its division may fail, so the callee's write has to wait.
// FENCE-LABEL: @exposed
// FENCE-NOT:   ge.call
// FENCE:       ge.fence
// FENCE:       ge.assign
func.func @exposed(%n: tensor<i64>, %count: !ge.ref<tensor<i64>>) -> tensor<i64> {
  ge.call @store %n, %count replacing "" by "" : (tensor<i64>, !ge.ref<tensor<i64>>) -> ()
  %0 = ge.div %n, %n : tensor<i64>
  func.return %0 : tensor<i64>
}

// INLINE-NOT: private
// FENCE:      private @layer
// FENCE-NOT:  private
func.func private @layer(%x: !x, %cache: !ge.ref<!x>) -> !x {
  %w_ref = ge.ref @a.w : !ge.ref<!w>
  %w = ge.read %w_ref : !w
  %product = ge.matmul %x, %w : (!x, !w) -> !x
  %bias_ref = ge.ref @a.bias : !ge.ref<!x>
  %bias = ge.read %bias_ref : !x
  %exp = ge.exp %bias : !x
  %y = ge.add %product, %exp : !x
  ge.assign %cache, %y : !x
  func.return %y : !x
}

func.func private @store(%n: tensor<i64>, %count: !ge.ref<tensor<i64>>) {
  ge.assign %count, %n : tensor<i64>
  func.return
}
