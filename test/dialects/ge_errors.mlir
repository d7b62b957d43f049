// RUN: transroad-opt %s --split-input-file --verify-diagnostics

func.func @f(%x: tensor<2x3xf32>, %y: tensor<3xf32>) {
  // expected-error-re @below {{ge.add: shapes differ: {{.*}}; broadcast first}}
  %0 = ge.add %x, %y : (tensor<2x3xf32>, tensor<3xf32>) -> tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>, %y: tensor<2x3xf16>) {
  // expected-error-re @below {{ge.add: dtypes do not go together: {{.*}}; cast first}}
  %0 = ge.add %x, %y : (tensor<2x3xf32>, tensor<2x3xf16>) -> tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<i32>) {
  // expected-error @below {{ge.exp: int32 is not supported}}
  %0 = ge.exp %x : tensor<i32>
  func.return
}
// -----
func.func @f() {
  // expected-error @below {{ge.constant: expected an integer}}
  %0 = ge.constant 0.5 : tensor<i32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.reshape: cannot turn float32[2, 3] into float32[5]}}
  %0 = ge.reshape %x : tensor<2x3xf32> to tensor<5xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.transpose: [0, 0] is not an order of 2 axes}}
  %0 = ge.transpose %x axes [0, 0] : tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.broadcast: cannot turn float32[2, 3] into float32[4, 3]}}
  %0 = ge.broadcast %x : tensor<2x3xf32> to tensor<4x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.slice: cannot turn float32[2, 3] into float32[2, 3]}}
  %0 = ge.slice %x starts [0, 1] steps [1, 1] : tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.concat: cannot join float32[2, 3], float32[2, 3] into float32[2, 3]}}
  %0 = ge.concat %x, %x axes [0] : tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.slice: a step cannot be 0}}
  %0 = ge.slice %x starts [0, 0] steps [1, 0] : tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.gather: 2*d0 may leave axis 0}}
  %0 = ge.gather %x at [2*d0, d1] : tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.gather: float32[2, 3] reaches outside float32[2, 3]}}
  %0 = ge.gather %x at [d0 + 1, d1] : tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.sum: expected float32[2, 1]}}
  %0 = ge.sum %x axes [1] : tensor<2x3xf32> to tensor<2xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.matmul: cannot multiply float32[2, 3] by float32[2, 3]}}
  %0 = ge.matmul %x, %x : tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{ge.attention: the bias must be float32[2, 2], not float32[2, 3]}}
  %0 = ge.attention %x, %x, %x, %x scale 1.0 : tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>, %r: tensor<2xf32>) {
  // expected-error @below {{ge.attention_gradient: expected "query", "key" or "value"}}
  %0 = ge.attention_gradient "bias" %x, %x, %x, %x, %r, %r scale 1.0 : (tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2xf32>, tensor<2xf32>) -> tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>, %r: tensor<2xf32>) {
  // expected-error @below {{ge.attention_gradient: the drift must be float32[2], not float32[2, 3]}}
  %0 = ge.attention_gradient "key" %x, %x, %x, %x, %r, %x scale 1.0 : (tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2x3xf32>, tensor<2xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>, %r: !ge.ref<tensor<6xf32>>) {
  // expected-error @below {{ge.assign: cannot assign float32[2, 3] to float32[6]}}
  ge.assign %r, %x : tensor<2x3xf32>
  func.return
}
// -----
ge.variable @weight : tensor<f32>
func.func @f() {
  // expected-error @below {{unknown variable 'wieght'}}
  // expected-error @below {{did you mean 'weight'?}}
  %0 = ge.ref @wieght : !ge.ref<tensor<f32>>
  func.return
}
// -----
ge.variable @w : tensor<f32>
func.func @f() {
  // expected-error @below {{ge.ref: the variable is tensor<f32>}}
  %0 = ge.ref @w : !ge.ref<tensor<f16>>
  func.return
}
// -----
// expected-error @below {{a variable's shape cannot depend on symbols}}
ge.variable @w : tensor<?xf32, #ge.sizes<n>>
// -----
// expected-error @below {{expected 0 <= least <= typical <= most}}
ge.symbol "n" most 4 typical 8
// -----
// expected-error @below {{ge.symbol: "n" must be declared once}}
ge.symbol "n" typical 8
ge.symbol "n" typical 4
// -----
// expected-error @below {{a symbol is an identifier, other than the index names}}
ge.symbol "d0" typical 8
// -----
// expected-error @below {{the size n is not declared}}
func.func @f(%x: tensor<?xf32, #ge.sizes<n>>) {
  func.return
}
// -----
// expected-error @below {{needs one size for each ?}}
func.func @f(%x: tensor<?xf32>) {
  func.return
}
// -----
// expected-error @below {{must place each of its axes exactly once}}
func.func @f(%x: tensor<2x3xf32, #ge.layout<d0, d1 mod 2>>) {
  func.return
}
// -----
// expected-error @below {{NHWC needs a tensor of rank 4, not 2}}
func.func @f(%x: tensor<2x3xf32, #ge.layout<NHWC>>) {
  func.return
}
// -----
// expected-error @below {{i4 is not an element type}}
func.func @f(%x: tensor<2xi4>) {
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{the operands are [tensor<2x3xf32>], not [tensor<6xf32>]}}
  %0 = ge.neg %x : tensor<6xf32>
  func.return
}
// -----
func.func @f() {
  // expected-error @below {{ge.neg: an operand is used before it is defined}}
  %0 = "ge.neg"(%0) : (tensor<f32>) -> tensor<f32>
  func.return
}
// -----
func.func @f(%x: tensor<2x3xf32>) {
  // expected-error @below {{4 weights are not rows of 3}}
  %0 = ge.mix %x axes [1] weights [1, 2, 3, 4] : tensor<2x3xf32> to tensor<2x1xf32>
  func.return
}
// -----
func.func @f(%x: tensor<2xf32>) {
  // expected-error @below {{ge.library: the arguments name tensor 1, but it has 1}}
  %0 = ge.library "aten.clone.default" %x arguments "{\"args\": [{\"tensor\": 1}]}" : tensor<2xf32>
  func.return
}
// -----
func.func @f() {
  // expected-error @below {{ge.library: the arguments name size 0, but it has 0}}
  %0 = ge.library "aten.zeros.default" arguments "{\"args\": [[{\"size\": 0}]]}" : tensor<2xf32>
  func.return
}
// -----
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  // expected-error @below {{the condition must be [bool[]], not [float32[4]]}}
  ge.if %x {
    ge.yield
  } else {
    ge.yield
  }
  func.return
}
// -----
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  // expected-error @below {{what a branch yields must be [float32[4]], not [bool[]]}}
  %y = ge.if %c : tensor<4xf32> {
    ge.yield %x
  } else {
    ge.yield %c
  }
  func.return
}
// -----
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  ge.if %c {
    %inner = ge.neg %x : tensor<4xf32>
    ge.yield
  } else {
    // expected-error @below {{%inner is used before it is defined}}
    ge.assign %r, %inner : tensor<4xf32>
    ge.yield
  }
  func.return
}
// -----
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  %y = "ge.if"(%c) ({
    // expected-error @below {{an operand is used before it is defined}}
    "ge.yield"(%y) : (tensor<4xf32>) -> ()
  }, {
    ge.yield %x
  }) : (tensor<i1>) -> tensor<4xf32>
  func.return
}
// -----
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  // expected-error @below {{ge.assign cannot be in the test}}
  ge.while {
    ge.assign %r, %x : tensor<4xf32>
    ge.yield %c
  } do {
    ge.yield
  }
  func.return
}
// -----
func.func @f(%c: tensor<i1>, %x: tensor<4xf32>, %r: !ge.ref<tensor<4xf32>>) {
  // expected-error @below {{a region's arguments must be [float32[4]], not []}}
  %y = ge.while %x : tensor<4xf32> {
    ge.yield %c
  } do {
    ge.yield %x
  }
  func.return
}
// -----
ge.variable @w : tensor<4xf32>
// expected-error @below {{it takes [tensor<4xf32>]}}
ge.derived @d : tensor<2xf32> sources [@w] {
^bb0(%w: tensor<2xf32>):
  ge.yield %w
}
// -----
ge.variable @w : tensor<4xf32>
ge.derived @d : tensor<4xf32> sources [@w] {
^bb0(%w: tensor<4xf32>):
  ge.yield %w
}
// expected-error @below {{a function assigns only one of @d and its sources}}
func.func @leaves_it_stale(%x: tensor<4xf32>) {
  %r = ge.ref @w : !ge.ref<tensor<4xf32>>
  ge.assign %r, %x : tensor<4xf32>
  func.return
}
// -----
ge.variable @w : tensor<4xf32>
ge.derived @d : tensor<4xf32> sources [@w] {
^bb0(%w: tensor<4xf32>):
  ge.yield %w
}
// expected-error @below {{a function assigns only one of @d and its sources}}
func.func @assigns_it_alone(%x: tensor<4xf32>) {
  %r = ge.ref @d : !ge.ref<tensor<4xf32>>
  ge.assign %r, %x : tensor<4xf32>
  func.return
}
// -----
func.func @f(%a: tensor<i64>) {
  // expected-error @below {{ge.lt: the result is bool; write `to tensor<i1>` after the operands' type}}
  %0 = ge.lt %a, %a : tensor<i64>
  func.return
}
// -----
func.func @a_yield_may_state_its_types(%go: tensor<i1>, %x: tensor<4xf32>) {
  %0 = ge.if %go : tensor<4xf32> {
    ge.yield %x : tensor<4xf32>
  } else {
    // expected-error @below {{the operands are [tensor<4xf32>], not [tensor<2xf32>]}}
    ge.yield %x : tensor<2xf32>
  }
  func.return
}
