// RUN: transroad-opt %s -p merge-tied-variables | filecheck %s

!t = tensor<4xf32>

// CHECK:      ge.variable @embedding : tensor<4xf32> trained
// CHECK-NEXT: ge.variable @other
ge.variable @embedding : !t
ge.variable @head : !t tied @embedding trained
ge.variable @other : !t

// CHECK-LABEL: @main
// CHECK-NEXT:  ge.ref @embedding
// CHECK-NEXT:  ge.ref @other
func.func @main() {
  %head = ge.ref @head : !ge.ref<!t>
  %other = ge.ref @other : !ge.ref<!t>
  func.return
}
