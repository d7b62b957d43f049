// RUN: transroad-opt %s -p plan-memory | filecheck %s
// RUN: transroad-opt %s -p plan-memory,plan-memory | filecheck %s

ge.symbol "n" typical 2
ge.symbol "m" typical 100

!t = !ge.ref<tensor<10xf32>>
!n = !ge.ref<tensor<?x16xf32, #ge.sizes<n>>>
!m = !ge.ref<tensor<?x16xf32, #ge.sizes<m>>>

// CHECK-LABEL: @dead_bytes_are_used_again
func.func @dead_bytes_are_used_again(%x: !t) -> !t {
                        // CHECK-NEXT: task.arena [128]
  %a = task.alloc : !t  // CHECK-NEXT: %a = task.alloc offset [0]
  %b = task.alloc : !t  // CHECK-NEXT: %b = task.alloc offset [64]
  %c = task.alloc : !t  // CHECK-NEXT: %c = task.alloc offset [0]
  %y = task.alloc : !t  // CHECK-NEXT: %y = task.alloc :
  task.copy %x -> %a
  task.copy %a -> %b
  task.copy %b -> %c
  task.copy %c -> %y
  func.return %y : !t
}

// %small would fit where %large was at the typical sizes, but not at all sizes.
// CHECK-LABEL: @a_plan_holds_for_every_size
func.func @a_plan_holds_for_every_size(%x: !m, %y: !n) {
                            // CHECK-NEXT: task.arena [128*m + 64*n]
  %large = task.alloc : !m  // CHECK-NEXT: offset [0]
  %alive = task.alloc : !m  // CHECK-NEXT: offset [64*m]
  %small = task.alloc : !n  // CHECK-NEXT: offset [128*m]
  task.copy %x -> %large
  task.copy %large -> %alive
  task.copy %y -> %small
  task.copy %alive -> %x
  func.return
}

// CHECK-LABEL: @pytorch_allocates_its_own_results
func.func @pytorch_allocates_its_own_results(%x: !t) {
  %a = task.alloc : !t  // CHECK-NEXT: %a = task.alloc :
  task.library "aten.clone.default" %x -> %a arguments "{\"args\": [{\"tensor\": 0}]}"
  task.copy %a -> %x
  func.return
}
