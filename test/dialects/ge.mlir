// RUN: %roundtrip

builtin.module {
  ge.symbol "n" typical 8
  ge.symbol "m" least 2 most 512 typical 16
  ge.symbol "found" least 0 typical 4
  ge.variable @w : tensor<4xf32>
  ge.variable @a.w : tensor<4xf32>
  ge.variable @b.w : tensor<4xf32>
  ge.variable @"layers.0/w" : tensor<4x20xbf16, #ge.layout<d1 floordiv 16, d0, d1 mod 16>>
  ge.variable @also_w : tensor<4xf32> tied @w
  ge.initializer @a.w : tensor<4xf32> = [0.100000001, -0.0, inf, nan]
  ge.initializer @b.w : tensor<4xf32>
  ge.literal "table" : tensor<2x2xi64> = [0, 1, -2, 3]
  ge.literal "halves" : tensor<2xbf16> = [1.0078125, -3.0]
  ge.encoded @q declared tensor<2x32xf32> encoding #ge.encoding<format = int8, order = [0, 1], summed = 1, group = 32> no_master
  ge.variable @"q:codes" : tensor<2x32xi8>
  ge.variable @"q:scales" : tensor<2x1xbf16>
  ge.derived @exp_w : tensor<4xf32> sources [@w] {
  ^bb0(%w: tensor<4xf32>):
    %0 = ge.exp %w : tensor<4xf32>
    ge.yield %0
  }

  func.func @regions(%go: tensor<i1>, %x: tensor<4xf32>) {
    %0 = ge.if %go : tensor<4xf32> {
      %1 = ge.neg %x : tensor<4xf32>
      ge.yield %1
    } else {
      ge.yield %x
    } attributes {ge.stream = "a"}
    %2, %3 = ge.while %go, %x : tensor<i1>, tensor<4xf32> {
    ^bb0(%again: tensor<i1>, %unused: tensor<4xf32>):
      ge.yield %again
    } do {
    ^bb0(%flag: tensor<i1>, %sum: tensor<4xf32>):
      %4 = ge.add %sum, %0 : tensor<4xf32>
      %5 = ge.xor %flag, %go : tensor<i1>
      ge.yield %5, %4
    }
    func.return
  }

  func.func @constants() {
    %0 = ge.constant inf : tensor<f32>
    %1 = ge.constant -inf : tensor<2xbf16>
    %2 = ge.constant nan : tensor<2xf16>
    %3 = ge.constant -0.0 : tensor<2xf32>
    %4 = ge.constant 0.0 : tensor<2xf32>
    %5 = ge.constant 1234567.0 : tensor<2xf32>
    %6 = ge.constant 0.30000000000000004 : tensor<2xf64>
    %7 = ge.constant 5.0e-324 : tensor<2xf64>
    %8 = ge.constant 1.0e+300 : tensor<2xf64>
    %9 = ge.constant -9223372036854775808 : tensor<2xi64>
    %10 = ge.constant 255 : tensor<0xui8>
    %11 = ge.constant 1 : tensor<2xi1>
    %12 = ge.index [d0*n + d1 mod 3 - 1] : tensor<2x?xi64, #ge.sizes<n>>
    func.return
  }

  func.func @elementwise(%x: tensor<4xf32>, %n: tensor<4xui8>) {
    %neg = ge.neg %x : tensor<4xf32>
    %abs = ge.abs %x : tensor<4xf32>
    %exp = ge.exp %x : tensor<4xf32>
    %expm1 = ge.expm1 %x : tensor<4xf32>
    %log = ge.log %x : tensor<4xf32>
    %log1p = ge.log1p %x : tensor<4xf32>
    %sqrt = ge.sqrt %x : tensor<4xf32>
    %rsqrt = ge.rsqrt %x : tensor<4xf32>
    %tanh = ge.tanh %x : tensor<4xf32>
    %erf = ge.erf %x : tensor<4xf32>
    %sin = ge.sin %x : tensor<4xf32>
    %cos = ge.cos %x : tensor<4xf32>
    %floor = ge.floor %x : tensor<4xf32>
    %ceil = ge.ceil %x : tensor<4xf32>
    %trunc = ge.trunc %x : tensor<4xf32>
    %round = ge.round %x : tensor<4xf32>
    %add = ge.add %x, %x : tensor<4xf32>
    %sub = ge.sub %x, %x : tensor<4xf32>
    %mul = ge.mul %x, %x : tensor<4xf32>
    %div = ge.div %x, %x : tensor<4xf32>
    %rem = ge.rem %x, %x : tensor<4xf32>
    %pow = ge.pow %x, %x : tensor<4xf32>
    %maximum = ge.maximum %x, %x : tensor<4xf32>
    %minimum = ge.minimum %x, %x : tensor<4xf32>
    %and = ge.and %n, %n : tensor<4xui8>
    %or = ge.or %n, %n : tensor<4xui8>
    %xor = ge.xor %n, %n : tensor<4xui8>
    %eq = ge.eq %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xi1>
    %ne = ge.ne %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xi1>
    %lt = ge.lt %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xi1>
    %le = ge.le %x, %x : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xi1>
    %select = ge.select %le, %x, %x : (tensor<4xi1>, tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    %cast = ge.cast %x : tensor<4xf32> to tensor<4xi16>
    func.return
  }

  func.func @movement(%x: tensor<4x6xf32>, %i: tensor<3x6xi64>) {
    %0 = ge.transdata %x : tensor<4x6xf32> to tensor<4x6xf32, #ge.layout<d1, d0>>
    %1 = ge.reshape %x : tensor<4x6xf32> to tensor<24xf32>
    %2 = ge.transpose %x axes [1, 0] : tensor<4x6xf32> to tensor<6x4xf32>
    %3 = ge.broadcast %x : tensor<4x6xf32> to tensor<?x4x6xf32, #ge.sizes<n>>
    %4 = ge.slice %x starts [3, 0] steps [-1, 2] : tensor<4x6xf32> to tensor<4x3xf32>
    %5 = ge.concat %x, %x axes [0] : (tensor<4x6xf32>, tensor<4x6xf32>) -> tensor<8x6xf32>
    %6 = ge.gather %x, %i at [i0, d1] : (tensor<4x6xf32>, tensor<3x6xi64>) -> tensor<3x6xf32>
    func.return
  }

  func.func @contractions(%x: tensor<4x4xf16>) {
    %0 = ge.sum %x axes [0, 1] : tensor<4x4xf16> to tensor<1x1xf16>
    %1 = ge.max %x axes [0] : tensor<4x4xf16> to tensor<1x4xf16>
    %2 = ge.min %x axes [] : tensor<4x4xf16>
    %3 = ge.matmul %x, %x : tensor<4x4xf16>
    %4 = ge.matmul %x, %x tf32 : (tensor<4x4xf16>, tensor<4x4xf16>) -> tensor<4x4xf32>
    %5 = ge.attention %x, %x, %x scale 0.17677669529663687 causal : tensor<4x4xf16>
    %6, %7 = ge.attention %x, %x, %x, %4 scale 1.0 : (tensor<4x4xf16>, tensor<4x4xf16>, tensor<4x4xf16>, tensor<4x4xf32>) -> (tensor<4x4xf16>, tensor<4xf32>)
    %8 = ge.attention_gradient "key" %x, %x, %x, %6, %7, %7, %4 scale 1.0 causal : (tensor<4x4xf16>, tensor<4x4xf16>, tensor<4x4xf16>, tensor<4x4xf16>, tensor<4xf32>, tensor<4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
    func.return
  }

  func.func @rows_and_hosts(%ref: !ge.ref<tensor<4xf32>>, %x: tensor<4xf32>, %ids: tensor<4xi64>) {
    %0 = ge.rows %ref start [n] : !ge.ref<tensor<2xf32>>
    %1 = ge.scatter %x, %x, %ids at [i0] : (tensor<4xf32>, tensor<4xf32>, tensor<4xi64>) -> tensor<4xf32>
    %2 = ge.host "part" %1 sizes [n] : tensor<4xf32>
    func.return
  }

  func.func @state(%mutated: !ge.ref<tensor<4xf32>>) {
    ge.require [m - n, n - 1]
    %0 = ge.ref @w : !ge.ref<tensor<4xf32>>
    %1 = ge.read %0 : tensor<4xf32>
    ge.assign %mutated, %1 : tensor<4xf32>
    %2 = ge.library "aten.roll.default" %1 arguments "{\22args\22: [{\22tensor\22: 0}, [{\22size\22: 0}]]}" sizes [n] : tensor<4xf32>
    func.return
  }

  func.func @patches(%x: tensor<1x2x4xf32>, %w: tensor<2x1x3xf32>) {
    %0 = ge.convolution %x, %w strides [1] padding [1] dilations [1] transposed tf32 : (tensor<1x2x4xf32>, tensor<2x1x3xf32>) -> tensor<1x2x4xf32>
    %1 = ge.window %x at [0, 1, 2*d0 + d1 - 1] fill -inf : tensor<1x2x4xf32> to tensor<2x3xf32>
    %2 = ge.product %1 axes [1] : tensor<2x3xf32> to tensor<2x1xf32>
    %3 = ge.atan2 %2, %2 : tensor<2x1xf32>
    %mixed = ge.mix %1 axes [0] weights [1, -2] : tensor<2x3xf32> to tensor<1x3xf32>
    %4 = ge.scatter %1, %3 at [d0, 2] accumulate : (tensor<2x3xf32>, tensor<2x1xf32>) -> tensor<2x3xf32>
    func.return
  }

  func.func @decode(%codes: tensor<2x16xui8>, %scales: tensor<2x1xf32>) {
    %0 = ge.decode %codes, %scales, %scales format "uint4" group 32 rounds_activations : (tensor<2x16xui8>, tensor<2x1xf32>, tensor<2x1xf32>) -> tensor<2x32xf32>
    func.return
  }

  func.func @training(%x: tensor<4xf32>, %ids: tensor<4xi64>) {
    %0 = ge.random %ids : tensor<4xi64> to tensor<4xf32>
    %1 = ge.replicated %0 group "world" ranks 2 declared : tensor<4xf32>
    ge.fence
    %2 = ge.all_reduce "world" %1 : tensor<4xf32>
    %3 = ge.optimization_barrier %2 : tensor<4xf32>
    ge.gradient @w %2, %ids
    func.return
  }

  func.func @shifts(%x: tensor<4xi64>) {
    %0 = ge.shl %x, %x : tensor<4xi64>
    %1 = ge.shr %x, %x : tensor<4xi64>
    func.return
  }

  func.func @experts(%x: tensor<2x1x4xf32>, %matrices: tensor<3x4x4xf32>, %scores: tensor<3xf32>) {
    %0 = ge.argsort %scores descending : tensor<3xf32> to tensor<2xi64>
    %1 = ge.gather_matmul %x, %matrices, %0 : (tensor<2x1x4xf32>, tensor<3x4x4xf32>, tensor<2xi64>) -> tensor<2x1x4xf32>
    func.return
  }

  func.func @a_size_from_data(%count: tensor<i64>) {
    ge.bind "found" %count
    %0 = ge.index [d0] : tensor<?xi64, #ge.sizes<found>>
    func.return
  }

  func.func private @layer() -> tensor<4xf32> {
    %0 = ge.ref @a.w : !ge.ref<tensor<4xf32>>
    %1 = ge.read %0 : tensor<4xf32>
    func.return %1 : tensor<4xf32>
  }

  func.func @layers() {
    %0 = ge.call @layer replacing "a." by "b." : tensor<4xf32>
    func.return
  }

  func.func @symbolic_sizes(%x: tensor<?x3x?xi8, #ge.sizes<m*n + 1, (n + 1) floordiv 2>>) {
    func.return
  }

  func.func @strides(%x: tensor<2x?xi32, [#ge.sizes<n>, #ge.layout<strides [2*n, 0]>]>) {
    func.return
  }
}
