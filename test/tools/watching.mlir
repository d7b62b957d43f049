// RUN: transroad-opt --list-passes | filecheck %s --check-prefix=LIST
// RUN: transroad-opt -p 'compile{target=avx2}' --print-pipeline | filecheck %s --check-prefix=PIPELINE
// RUN: transroad-opt %s -p compile --print-changed --trace-patterns --time-passes 2> %t | transroad-opt
// RUN: filecheck %s < %t

// LIST:      {{^}}split-sums{pieces=
// LIST-NEXT: {{^    \w+}}

// PIPELINE: {{^}}attach-target{target="avx2"},decompose,{{.*}},fuse{{.*}},select-cpu-schedules{

// CHECK:     canonicalize: {{\w+}} on ge.transpose %twice at {{.*}}watching.mlir:19
// CHECK:     IR after canonicalize:
// CHECK-NOT: IR after recover
// CHECK:     IR after fuse:
// CHECK:     {{\d}} ms fuse
// CHECK:     {{\d}} ms all
func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %once = ge.transpose %x axes [1, 0] : tensor<4x4xf32>
  %twice = ge.transpose %once axes [1, 0] : tensor<4x4xf32>
  %y = ge.exp %twice : tensor<4x4xf32>
  func.return %y : tensor<4x4xf32>
}
