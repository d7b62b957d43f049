// RUN: transroad-opt %s -p canonicalize | filecheck %s --check-prefix=FOLD
// RUN: transroad-opt %s -p fence-writes | filecheck %s --check-prefix=FENCE
// RUN: transroad-opt %s -p derive-variables | filecheck %s --check-prefix=DERIVE
// RUN: not transroad-opt %s -p fuse 2>&1 | filecheck %s --check-prefix=FUSE

// FUSE: a branch is left

!t = tensor<4xi64>
ge.variable @w : !t
ge.variable @total : !t

// FOLD-LABEL: @a_known_branch_is_inlined
// FOLD-NEXT:  %[[Y:.+]] = ge.neg %x
// FOLD-NEXT:  func.return %[[Y]]
func.func @a_known_branch_is_inlined(%x: !t) -> !t {
  %true = ge.constant 1 : tensor<i1>
  %y = ge.if %true : !t {
    %0 = ge.neg %x : !t
    ge.yield %0
  } else {
    ge.yield %x
  }
  func.return %y : !t
}

// FOLD-LABEL:  @a_branch_that_only_assigns
// FOLD:        ge.if
// FENCE-LABEL: @a_branch_that_only_assigns
// FENCE:       %[[OLD:.+]] = ge.read %[[TOTAL:.+]] :
// FENCE-NEXT:  %[[NEW:.+]] = ge.if %c
// FENCE-NOT:   ge.assign
// FENCE:       } else {
// FENCE-NEXT:    ge.yield %[[OLD]]
// FENCE:       ge.fence
// FENCE:       ge.assign %[[TOTAL]], %[[NEW]]
func.func @a_branch_that_only_assigns(%c: tensor<i1>, %x: !t) {
  ge.if %c {
    %total = ge.ref @total : !ge.ref<!t>
    %0 = ge.div %x, %x : !t
    ge.assign %total, %0 : !t
    ge.yield
  } else {
    ge.yield
  }
  func.return
}

// DERIVE-LABEL: @what_may_fail_is_not_hoisted_out_of_a_branch
// DERIVE:       ge.if
// DERIVE-NOT:   ge.mul
// DERIVE:       ge.div
func.func @what_may_fail_is_not_hoisted_out_of_a_branch(%c: tensor<i1>, %x: !t) -> !t {
  %ref = ge.ref @w : !ge.ref<!t>
  %y = ge.if %c : !t {
    %w = ge.read %ref : !t
    %square = ge.mul %w, %w : !t
    %0 = ge.div %square, %w : !t
    ge.yield %0
  } else {
    ge.yield %x
  }
  func.return %y : !t
}
