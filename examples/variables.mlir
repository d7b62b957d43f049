// A layer whose weight is a variable, which each call uses and then updates.
// A read is a value: the product sees the weight from before the assign. No copy is left to keep
// that promise, since the product runs first and the subtraction then works in place.
//   transroad-opt examples/variables.mlir -p fuse,lower-to-tasks
//   transroad-opt examples/variables.mlir -p compile

ge.variable @w : tensor<64x32xf32>
ge.variable @steps : tensor<i64>

func.func @step(%x: tensor<8x64xf32>, %delta: tensor<64x32xf32>) -> tensor<8x32xf32> {
  %w = ge.ref @w : !ge.ref<tensor<64x32xf32>>
  %old = ge.read %w : tensor<64x32xf32>
  %y = ge.matmul %x, %old : (tensor<8x64xf32>, tensor<64x32xf32>) -> tensor<8x32xf32>
  %update = ge.sub %old, %delta : tensor<64x32xf32>
  ge.assign %w, %update : tensor<64x32xf32>

  %steps = ge.ref @steps : !ge.ref<tensor<i64>>
  %before = ge.read %steps : tensor<i64>
  %one = ge.constant 1 : tensor<i64>
  %count = ge.add %before, %one : tensor<i64>
  ge.assign %steps, %count : tensor<i64>
  func.return %y : tensor<8x32xf32>
}
