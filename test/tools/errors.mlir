// RUN: not transroad-opt %s 2>&1 | filecheck %s

// CHECK-NOT: Traceback
// CHECK:     transroad-opt: error: {{.*}}errors.mlir:8:3: ge.exp: int32 is not supported; cast first
// CHECK-NEXT: hint: ge.exp: Elementwise, on floats.
// CHECK-NOT: {{.}}
func.func @main(%x: tensor<4xi32>) {
  %0 = ge.exp %x : tensor<4xi32>
  func.return
}
