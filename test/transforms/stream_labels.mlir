// RUN: transroad-opt %s -p fuse-transdata | filecheck %s
// RUN: transroad-opt %s -p compile | filecheck %s --check-prefix=TASKS

!t = tensor<16x16xf32>
!p = tensor<16x16xf32, #ge.layout<FRACTAL_NZ>>

// CHECK-LABEL: @conversions_without_a_label_merge
func.func @conversions_without_a_label_merge(%x: !t) -> (!p, !p, !p) {
  %a = ge.transdata %x {ge.stream = "A"} : !t to !p
  %b = ge.transdata %x : !t to !p
  %c = ge.transdata %x : !t to !p
  func.return %a, %b, %c : !p, !p, !p  // CHECK: return %a, %b, %b
}

// CHECK-LABEL: @conversions_with_one_label_merge
func.func @conversions_with_one_label_merge(%x: !t) -> (!p, !p, !p) {
  %a = ge.transdata %x {ge.stream = "A"} : !t to !p
  %b = ge.transdata %x {ge.stream = "A"} : !t to !p
  %c = ge.transdata %x : !t to !p
  func.return %a, %b, %c : !p, !p, !p  // CHECK: return %a, %a, %c
}

// TASKS-LABEL: func.func @a_label_stops_fusion
func.func @a_label_stops_fusion(%x: !t) -> !t {
  %a = ge.exp %x {ge.stream = "A"} : !t  // TASKS: task.launch @{{\w+}} %x -> %a {ge.stream = "A"}
  %b = ge.neg %a : !t                    // TASKS: task.launch @{{\w+}} %a -> %b stream 1
  func.return %b : !t
}
