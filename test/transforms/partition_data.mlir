// RUN: transroad-opt %s -p partition-data | filecheck %s

!t = tensor<4xf32>

// CHECK-LABEL: @neighbours_share_an_exchange
// CHECK-NEXT:  %[[A:.+]], %[[B:.+]] = ge.all_reduce "world" %a, %b
// CHECK:       ge.div %[[A]]
// CHECK:       ge.div %[[B]]
func.func @neighbours_share_an_exchange(%a: !t, %b: !t) -> (!t, !t) {
  %0 = ge.replicated %a group "world" ranks 2 : !t
  %1 = ge.replicated %b group "world" ranks 2 : !t
  func.return %0, %1 : !t, !t
}

// CHECK-LABEL:   @one_that_needs_the_other_does_not
// CHECK-COUNT-2: ge.all_reduce
func.func @one_that_needs_the_other_does_not(%a: !t) -> !t {
  %0 = ge.replicated %a group "world" ranks 2 : !t
  %1 = ge.replicated %0 group "world" ranks 2 : !t
  func.return %1 : !t
}

// CHECK-LABEL: @a_bucket_goes_where_its_last_value_is_ready
// CHECK-NEXT:  %b = ge.neg %a
// CHECK-NEXT:  ge.all_reduce "world" %a, %b
// CHECK-NEXT:  %c = ge.abs %b
// CHECK-NEXT:  ge.fence
// CHECK-COUNT-2: ge.div
func.func @a_bucket_goes_where_its_last_value_is_ready(%a: !t) -> (!t, !t, !t) {
  %0 = ge.replicated %a group "world" ranks 2 : !t
  %b = ge.neg %a : !t
  %1 = ge.replicated %b group "world" ranks 2 : !t
  %c = ge.abs %b : !t
  ge.fence
  func.return %0, %1, %c : !t, !t, !t
}
