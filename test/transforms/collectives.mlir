// RUN: transroad-opt %s -p fuse-transdata | filecheck %s

!t = tensor<1x17x4x4xf32>
!p = tensor<1x17x4x4xf32, #ge.layout<NC1HWC0>>
!q = tensor<1x17x4x4xf32, #ge.layout<NHWC>>

// CHECK-LABEL: @mirrored_conversions_cancel
// CHECK-NEXT:  ge.abs
// CHECK-NEXT:  ge.all_reduce {{.*}}NC1HWC0
// CHECK-NEXT:  ge.abs
// CHECK-NEXT:  func.return
func.func @mirrored_conversions_cancel(%x: !p) -> !p {
  %a = ge.abs %x : !p
  %sent = ge.transdata %a : !p to !t
  %sum = ge.all_reduce "world" %sent : !t
  %back = ge.transdata %sum : !t to !p
  %y = ge.abs %back : !p
  func.return %y : !p
}

// CHECK-LABEL: @only_the_mirrored_pairs_of_a_bucket_go
// CHECK-NEXT:  %b = ge.transdata %y
// CHECK-NEXT:  %c = ge.neg %z
// CHECK-NEXT:  ge.all_reduce "world" %x, %b, %c
// CHECK-NEXT:  %e = ge.transdata
// CHECK-NEXT:  %f = ge.neg
// CHECK-NEXT:  func.return
func.func @only_the_mirrored_pairs_of_a_bucket_go(%x: !p, %y: !p, %z: !t) -> (!p, !q, !t) {
  %a = ge.transdata %x : !p to !t
  %b = ge.transdata %y : !p to !t
  %c = ge.neg %z : !t
  %u, %v, %w = ge.all_reduce "world" %a, %b, %c : (!t, !t, !t) -> (!t, !t, !t)
  %d = ge.transdata %u : !t to !p
  %e = ge.transdata %v : !t to !q
  %f = ge.neg %w : !t
  func.return %d, %e, %f : !p, !q, !t
}

// CHECK-LABEL: @ranks_with_other_layouts_need_the_declared_one
// CHECK-COUNT-2: ge.transdata
func.func @ranks_with_other_layouts_need_the_declared_one(%x: !p) -> !p {
  %sent = ge.transdata %x : !p to !t
  %sum = ge.all_reduce "world" %sent declared : !t
  %back = ge.transdata %sum : !t to !p
  func.return %back : !p
}
