// RUN: transroad-opt %s -p merge-tied-variables --split-input-file --verify-diagnostics | filecheck %s

!t = tensor<4xf32>

// CHECK:      ge.variable @embedding : tensor<4xf32> trained
// CHECK-NEXT: ge.variable @other
ge.variable @embedding : !t
ge.variable @head : !t tied @embedding trained
ge.variable @other : !t

// CHECK-NEXT: ge.derived @sum : tensor<4xf32> sources [@other, @embedding]
ge.derived @sum : !t sources [@other, @head] {
^bb0(%a: !t, %b: !t):
  %sum = ge.add %a, %b : !t
  ge.yield %sum
}

// CHECK-LABEL: @main
// CHECK-NEXT:  ge.ref @embedding
// CHECK-NEXT:  ge.ref @other
func.func @main() {
  %head = ge.ref @head : !ge.ref<!t>
  %other = ge.ref @other : !ge.ref<!t>
  func.return
}

// CHECK-LABEL: @backward
// CHECK-NEXT:  ge.gradient @embedding %g
func.func @backward(%g: !t) {
  ge.gradient @head %g
  func.return
}
// -----
// CHECK: @b is tied to @a, but has another road
ge.variable @a : tensor<4xf32> road #ge.road<reshape to tensor<2x2xf32>>
ge.variable @b : tensor<4xf32> tied @a
