// RUN: transroad-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: task.copy: only a ref can be written
func.func @f(%x: tensor<4xf32>) {
  task.copy %x -> %x
  func.return
}
// -----
// CHECK: task.copy: cannot copy float32[4] to float16[4]
func.func @f(%x: tensor<4xf32>, %r: !ge.ref<tensor<4xf16>>) {
  task.copy %x -> %r
  func.return
}
// -----
// CHECK: unknown kernel 'missing'
func.func @f(%r: !ge.ref<tensor<4xf32>>) {
  task.launch @missing -> %r
  func.return
}
