// RUN: transroad-opt --list-passes | filecheck %s --check-prefix=LIST
// RUN: transroad-opt -p 'compile{target=avx2}' --print-pipeline | filecheck %s --check-prefix=PIPELINE
// RUN: transroad-opt %s -p compile --print-changed --trace-patterns --time-passes 2> %t | filecheck %s
// RUN: filecheck %s --check-prefix=STDERR < %t

// LIST:      {{^}}split-sums{pieces=
// LIST-NEXT: {{^    \w+}}

// PIPELINE: {{^}}attach-target{target="avx2"},decompose,{{.*}},fuse{{.*}},select-cpu-schedules{

// CHECK:     IR after canonicalize:
// CHECK-NOT: IR after recover
// CHECK-NOT: {{ ms }}
// CHECK:     IR after fuse:

// STDERR: canonicalize: {{\w+}} on ge.transpose %twice at {{.*}}watching.mlir:20
// STDERR: {{\d}} ms fuse
// STDERR: {{\d}} ms all
func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %once = ge.transpose %x permutation [1, 0] : tensor<4x4xf32>
  %twice = ge.transpose %once permutation [1, 0] : tensor<4x4xf32>
  %y = ge.exp %twice : tensor<4x4xf32>
  func.return %y : tensor<4x4xf32>
}
