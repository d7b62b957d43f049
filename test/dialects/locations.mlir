// RUN: transroad-opt %s --print-debuginfo --print-op-generic | transroad-opt --print-debuginfo | filecheck %s
// RUN: transroad-opt %s --print-debuginfo -p compile | transroad-opt --print-debuginfo | filecheck %s --check-prefix=TASKS

func.func @main(%x: tensor<4xi32>) -> tensor<4xi32> {
  %0 = ge.neg %x : tensor<4xi32>
  %1 = ge.abs %0 : tensor<4xi32> loc("model.py":41:0)
  %2 = ge.div %x, %1 : tensor<4xi32> loc(callsite("torch/nn.py":7:0 at "model.py":42:0))
  func.return %2 : tensor<4xi32>
}

// CHECK:      ge.neg {{.*}} loc("{{.*}}locations.mlir":5:3)
// CHECK-NEXT: ge.abs {{.*}} loc("model.py":41:0)
// CHECK-NEXT: ge.div {{.*}} loc(callsite("torch/nn.py":7:0 at "model.py":42:0))

// TASKS: math.absi {{.*}} loc("model.py":41:0)
// TASKS: kernel.check "division" {{.*}} at "model.py":42:0))
// TASKS: task.launch {{.*}} at "model.py":42:0))
