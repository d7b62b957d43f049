// RUN: transroad-opt %s -p decompose | filecheck %s
// Only a plugin has composite ops: examples/softplus_plugin/test has one that is decomposed.

// CHECK-LABEL: @our_ops_stay
// CHECK-NEXT:  ge.tanh %x
// CHECK-NEXT:  func.return
func.func @our_ops_stay(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = ge.tanh %x : tensor<4xf32>
  func.return %y : tensor<4xf32>
}
