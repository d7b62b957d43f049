// RUN: transroad-opt %s -p recover-softplus | filecheck %s
// RUN: xdsl-opt %s -p recover-softplus | filecheck %s
// RUN: transroad-opt %s -p recover-softplus,compile --bisect

// CHECK-LABEL: @main
// CHECK:         %y = act.softplus %x : tensor<8xf32>
// CHECK:         %other = ge.log
func.func @main(%x: tensor<8xf32>) -> (tensor<8xf32>, tensor<8xf32>) {
  %one = ge.constant 1.0 : tensor<8xf32>
  %two = ge.constant 2.0 : tensor<8xf32>
  %exp = ge.exp %x : tensor<8xf32>
  %plus_one = ge.add %one, %exp : tensor<8xf32>
  %y = ge.log %plus_one : tensor<8xf32>
  %plus_two = ge.add %exp, %two : tensor<8xf32>
  %other = ge.log %plus_two : tensor<8xf32>
  func.return %y, %other : tensor<8xf32>, tensor<8xf32>
}
