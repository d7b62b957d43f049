// Causal self-attention with a residual and an RMS norm, for any number of tokens.
// It becomes two kernels. The views that split and join the heads turn into offsets, and the
// residual is added in the attention kernel's epilogue.
//   transroad-opt examples/attention.mlir -p compile
//   transroad-opt examples/attention.mlir -p compile -t triton

ge.symbol "tokens" least 1 typical 128

!rows = tensor<?x64xf32, #ge.sizes<tokens>>
!column = tensor<?x1xf32, #ge.sizes<tokens>>
!split = tensor<?x2x32xf32, #ge.sizes<tokens>>
!heads = tensor<2x?x32xf32, #ge.sizes<tokens>>

func.func @block(%x: !rows, %gain: tensor<64xf32>) -> !rows {
  // Two heads of 32 features. Each token is its own query, key and value.
  %split = ge.reshape %x : !rows to !split
  %heads = ge.transpose %split axes [1, 0, 2] : !split to !heads
  %mixed = ge.attention %heads, %heads, %heads scale 0.177 causal : !heads
  %back = ge.transpose %mixed axes [1, 0, 2] : !heads to !split
  %joined = ge.reshape %back : !split to !rows
  %residual = ge.add %x, %joined : !rows

  // residual / sqrt(mean(residual^2) + epsilon) * gain
  %squares = ge.mul %residual, %residual : !rows
  %total = ge.sum %squares axes [1] : !rows to !column
  %count = ge.constant 64.0 : !column
  %mean = ge.div %total, %count : !column
  %epsilon = ge.constant 1.0e-6 : !column
  %padded = ge.add %mean, %epsilon : !column
  %scale = ge.rsqrt %padded : !column
  %scales = ge.broadcast %scale : !column to !rows
  %unit = ge.mul %residual, %scales : !rows
  %gains = ge.broadcast %gain : tensor<64xf32> to !rows
  %norm = ge.mul %unit, %gains : !rows
  func.return %norm : !rows
}
