// A two-layer perceptron for any batch size. Each layer becomes one kernel.
//   transroad-opt examples/mlp.mlir -p compile
//   transroad-opt examples/mlp.mlir -p compile -t triton

ge.symbol "batch" typical 32

func.func @mlp(
    %x: tensor<?x64xf32, #ge.sizes<batch>>,
    %w1: tensor<64x256xf32>,
    %b1: tensor<256xf32>,
    %w2: tensor<256x10xf32>
) -> tensor<?x10xf32, #ge.sizes<batch>> {
  %product = ge.matmul %x, %w1 : (tensor<?x64xf32, #ge.sizes<batch>>, tensor<64x256xf32>) -> tensor<?x256xf32, #ge.sizes<batch>>
  %bias = ge.broadcast %b1 : tensor<256xf32> to tensor<?x256xf32, #ge.sizes<batch>>
  %sum = ge.add %product, %bias : tensor<?x256xf32, #ge.sizes<batch>>
  %zero = ge.constant 0.0 : tensor<?x256xf32, #ge.sizes<batch>>
  %relu = ge.maximum %sum, %zero : tensor<?x256xf32, #ge.sizes<batch>>
  %logits = ge.matmul %relu, %w2 : (tensor<?x256xf32, #ge.sizes<batch>>, tensor<256x10xf32>) -> tensor<?x10xf32, #ge.sizes<batch>>
  func.return %logits : tensor<?x10xf32, #ge.sizes<batch>>
}
