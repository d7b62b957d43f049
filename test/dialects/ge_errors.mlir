// RUN: transroad-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | filecheck %s

// CHECK: ge_errors.mlir:5:3: ge.add: shapes differ: {{.*}}; broadcast first
func.func @f(%x: tensor<2x3xf32>, %y: tensor<3xf32>) {
  %0 = ge.add %x, %y : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.add: dtypes do not go together: {{.*}}; cast first
func.func @f(%x: tensor<2x3xf32>, %y: tensor<2x3xf16>) {
  %0 = ge.add %x, %y : (tensor<2x3xf32>, tensor<2x3xf16>) -> tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.exp: int32 is not supported
func.func @f(%x: tensor<i32>) {
  %0 = ge.exp %x : tensor<i32>
  func.return
}
// -----
// CHECK: ge.constant: expected an integer
func.func @f() {
  %0 = ge.constant 0.5 : tensor<i32>
  func.return
}
// -----
// CHECK: ge.reshape: cannot turn float32[2, 3] into float32[5]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.reshape %x : tensor<2x3xf32> to tensor<5xf32>
  func.return
}
// -----
// CHECK: ge.transpose: [0, 0] is not an order of 2 axes
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.transpose %x axes [0, 0] : tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.broadcast: cannot turn float32[2, 3] into float32[4, 3]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.broadcast %x : tensor<2x3xf32> to tensor<4x3xf32>
  func.return
}
// -----
// CHECK: ge.slice: cannot turn float32[2, 3] into float32[2, 3]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.slice %x starts [0, 1] steps [1, 1] : tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.concat: cannot join float32[2, 3], float32[2, 3] into float32[2, 3]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.concat %x, %x axes [0] : tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.slice: a step cannot be 0
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.slice %x starts [0, 0] steps [1, 0] : tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.gather: 2*d0 may leave axis 0
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.gather %x at [2*d0, d1] : tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.gather: float32[2, 3] reaches outside float32[2, 3]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.gather %x at [d0 + 1, d1] : tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.sum: expected float32[2, 1]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.sum %x axes [1] : tensor<2x3xf32> to tensor<2xf32>
  func.return
}
// -----
// CHECK: ge.matmul: cannot multiply float32[2, 3] by float32[2, 3]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.matmul %x, %x : tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.attention: the bias must be float32[2, 2], not float32[2, 3]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.attention %x, %x, %x, %x scale 1.0 : tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.attention_gradient: expected "query", "key" or "value"
func.func @f(%x: tensor<2x3xf32>, %r: tensor<2xf32>) {
  %0 = ge.attention_gradient "bias" %x, %x, %x, %x, %r, %r scale 1.0 : (tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.attention_gradient: the drift must be float32[2], not float32[2, 3]
func.func @f(%x: tensor<2x3xf32>, %r: tensor<2xf32>) {
  %0 = ge.attention_gradient "key" %x, %x, %x, %x, %r, %x scale 1.0 : (tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  func.return
}
// -----
// CHECK: ge.assign: cannot assign float32[2, 3] to float32[6]
func.func @f(%x: tensor<2x3xf32>, %r: !ge.ref<tensor<6xf32>>) {
  ge.assign %r, %x : tensor<2x3xf32>
  func.return
}
// -----
// CHECK: unknown variable 'wieght'
// CHECK-NEXT: did you mean 'weight'?
ge.variable @weight : tensor<f32>
func.func @f() {
  %0 = ge.ref @wieght : !ge.ref<tensor<f32>>
  func.return
}
// -----
// CHECK: ge.ref: the variable is tensor<f32>
ge.variable @w : tensor<f32>
func.func @f() {
  %0 = ge.ref @w : !ge.ref<tensor<f16>>
  func.return
}
// -----
// CHECK: a variable's shape cannot depend on symbols
ge.variable @w : tensor<?xf32, #ge.sizes<n>>
// -----
// CHECK: expected 0 <= least <= typical <= most
ge.symbol "n" most 4 typical 8
// -----
// CHECK: ge.symbol: "n" must be declared once
ge.symbol "n" typical 8
ge.symbol "n" typical 4
// -----
// CHECK: a symbol is an identifier, other than the index names
ge.symbol "d0" typical 8
// -----
// CHECK: the size n is not declared
func.func @f(%x: tensor<?xf32, #ge.sizes<n>>) {
  func.return
}
// -----
// CHECK: needs one size for each ?
func.func @f(%x: tensor<?xf32>) {
  func.return
}
// -----
// CHECK: must place each of its axes exactly once
func.func @f(%x: tensor<2x3xf32, #ge.layout<d0, d1 mod 2>>) {
  func.return
}
// -----
// CHECK: NHWC needs a tensor of rank 4, not 2
func.func @f(%x: tensor<2x3xf32, #ge.layout<NHWC>>) {
  func.return
}
// -----
// CHECK: i4 is not an element type
func.func @f(%x: tensor<2xi4>) {
  func.return
}
// -----
// CHECK: the operands are [tensor<2x3xf32>], not [tensor<6xf32>]
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.neg %x : tensor<6xf32>
  func.return
}
// -----
// CHECK: ge.neg: an operand is used before it is defined
func.func @f() {
  %0 = "ge.neg"(%0) : (tensor<f32>) -> tensor<f32>
  func.return
}
// -----
// CHECK: 4 weights are not rows of 3
func.func @f(%x: tensor<2x3xf32>) {
  %0 = ge.mix %x axes [1] weights [1, 2, 3, 4] : tensor<2x3xf32> to tensor<2x1xf32>
  func.return
}
// -----
// CHECK: ge.library: the arguments name tensor 1, but it has 1
func.func @f(%x: tensor<2xf32>) {
  %0 = ge.library "aten.clone.default" %x arguments "{\"args\": [{\"tensor\": 1}]}" : tensor<2xf32>
  func.return
}
// -----
// CHECK: ge.library: the arguments name size 0, but it has 0
func.func @f() {
  %0 = ge.library "aten.zeros.default" arguments "{\"args\": [[{\"size\": 0}]]}" : tensor<2xf32>
  func.return
}
// -----
// CHECK: the condition must be [bool[]], not [float32[4]]
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  ge.if %x {
    ge.yield
  } else {
    ge.yield
  }
  func.return
}
// -----
// CHECK: what a branch yields must be [float32[4]], not [bool[]]
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  %y = ge.if %c : tensor<4xf32> {
    ge.yield %x
  } else {
    ge.yield %c
  }
  func.return
}
// -----
// CHECK: %inner is used before it is defined
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  ge.if %c {
    %inner = ge.neg %x : tensor<4xf32>
    ge.yield
  } else {
    ge.assign %r, %inner : tensor<4xf32>
    ge.yield
  }
  func.return
}
// -----
// CHECK: an operand is used before it is defined
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  %y = "ge.if"(%c) ({
    "ge.yield"(%y) : (tensor<4xf32>) -> ()
  }, {
    ge.yield %x
  }) : (tensor<i1>) -> tensor<4xf32>
  func.return
}
// -----
// CHECK: ge.assign cannot be in the test
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  ge.while {
    ge.assign %r, %x : tensor<4xf32>
    ge.yield %c
  } do {
    ge.yield
  }
  func.return
}
// -----
// CHECK: a region's arguments must be [float32[4]], not []
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  %y = ge.while %x : tensor<4xf32> {
    ge.yield %c
  } do {
    ge.yield %x
  }
  func.return
}
// -----
// CHECK: it takes [tensor<4xf32>]
ge.variable @w : tensor<4xf32>
ge.derived @d : tensor<2xf32> sources [@w] {
^bb0(%w: tensor<2xf32>):
  ge.yield %w
}
// -----
// CHECK: a function assigns only one of @d and its sources
ge.variable @w : tensor<4xf32>
ge.derived @d : tensor<4xf32> sources [@w] {
^bb0(%w: tensor<4xf32>):
  ge.yield %w
}
func.func @leaves_it_stale(%x: tensor<4xf32>) {
  %r = ge.ref @w : !ge.ref<tensor<4xf32>>
  ge.assign %r, %x : tensor<4xf32>
  func.return
}
// -----
// CHECK: a function assigns only one of @d and its sources
ge.variable @w : tensor<4xf32>
ge.derived @d : tensor<4xf32> sources [@w] {
^bb0(%w: tensor<4xf32>):
  ge.yield %w
}
func.func @assigns_it_alone(%x: tensor<4xf32>) {
  %r = ge.ref @d : !ge.ref<tensor<4xf32>>
  ge.assign %r, %x : tensor<4xf32>
  func.return
}
// -----
// CHECK: ge.lt: the result is bool; write `to tensor<i1>` after the operands' type
func.func @f(%a: tensor<i64>) {
  %0 = ge.lt %a, %a : tensor<i64>
  func.return
}
// -----
// CHECK: the operands are [tensor<4xf32>], not [tensor<2xf32>]
func.func @a_yield_may_state_its_types(%go: tensor<i1>, %x: tensor<4xf32>) {
  %0 = ge.if %go : tensor<4xf32> {
    ge.yield %x : tensor<4xf32>
  } else {
    ge.yield %x : tensor<2xf32>
  }
  func.return
}
