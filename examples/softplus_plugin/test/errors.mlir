// RUN: transroad-opt %s --verify-diagnostics

func.func @main(%x: tensor<8xi32>) -> tensor<8xi32> {
  // expected-error @+1 {{int32 is not supported}}
  %y = act.softplus %x : tensor<8xi32>
  func.return %y : tensor<8xi32>
}
