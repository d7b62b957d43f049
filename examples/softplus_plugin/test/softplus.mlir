// RUN: transroad-run %s | filecheck %s
// RUN: transroad-opt %s -p decompose | filecheck %s --check-prefix=PARTS
// RUN: transroad-opt %s -p compile -t triton | filecheck %s --check-prefix=TRITON

// CHECK: float32[2]  1000 1000
// PARTS-NOT: act.softplus
// PARTS:     ge.log
// TRITON: @triton.jit
func.func @main() -> tensor<2xf32> {
  %x = ge.constant 1000.0 : tensor<2xf32>
  %y = act.softplus %x : tensor<2xf32>
  func.return %y : tensor<2xf32>
}
