// RUN: transroad-opt %s -p outline-regions | filecheck %s
// RUN: transroad-opt %s -p outline-regions | filecheck %s --check-prefix=GONE

// GONE-NOT: {{ge\.(if|while|yield)}}

!t = tensor<4xf32>
ge.symbol "n" least 0 typical 4
ge.variable @w : !t
ge.variable @total : !t

// CHECK-LABEL: @straight
// CHECK-NEXT:  ge.neg
// CHECK-NEXT:  func.return
func.func @straight(%x: !t) -> !t {
  %y = ge.neg %x : !t
  func.return %y : !t
}

// The task names the variable that it assigns, and not the one that is only read.
// CHECK-LABEL: @branch(
// CHECK-NEXT:  %[[TOTAL:.+]] = ge.ref @total
// CHECK-NEXT:  %[[Y:.+]] = task.alloc
// CHECK-NEXT:  task.if {{.*}}%c, %x -> %[[Y]], %[[TOTAL]]
// CHECK-NEXT:  ge.read %[[Y]]
func.func @branch(%c: tensor<i1>, %x: !t) -> !t {
  %w = ge.ref @w : !ge.ref<!t>
  %weight = ge.read %w : !t
  %y = ge.if %c : !t {
    %0 = ge.mul %x, %weight : !t
    ge.yield %0
  } else {
    %total = ge.ref @total : !ge.ref<!t>
    ge.assign %total, %x : !t
    ge.yield %x
  }
  func.return %y : !t
}

// The test runs before the first round, so there may be none.
// CHECK-LABEL: @loop(
// CHECK-NEXT:  ge.lt %first, %limit
// CHECK:       task.while
func.func @loop(%first: tensor<i64>, %limit: tensor<i64>) -> tensor<i64> {
  %y = ge.while %first : tensor<i64> {
  ^bb0(%x: tensor<i64>):
    %0 = ge.lt %x, %limit : tensor<i64> to tensor<i1>
    ge.yield %0
  } do {
  ^bb0(%x: tensor<i64>):
    %0 = ge.add %x, %x : tensor<i64>
    ge.yield %0
  }
  func.return %y : tensor<i64>
}

// CHECK-LABEL: @sized(
// CHECK-NEXT:  ge.bind "n" %count
// CHECK-NEXT:  task.call @sized.n
// CHECK-NEXT:  func.return
func.func @sized(%count: tensor<i64>) -> tensor<?xi64, #ge.sizes<n>> {
  ge.bind "n" %count
  %y = ge.index [d0] : tensor<?xi64, #ge.sizes<n>>
  func.return %y : tensor<?xi64, #ge.sizes<n>>
}

// CHECK-LABEL: private @branch.then
// CHECK-NEXT:  ge.ref @w
// CHECK-LABEL: private @branch.else
// CHECK-LABEL: private @loop.body
// CHECK:       %[[NEXT:.+]] = ge.add
// CHECK-NEXT:  ge.lt %[[NEXT]], %limit
// CHECK-LABEL: private @sized.n
// CHECK-NEXT:  ge.index
