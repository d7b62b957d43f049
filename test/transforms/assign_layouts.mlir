// RUN: transroad-opt %s -p 'assign-layouts{panel-width=16}' | filecheck %s
// RUN: transroad-opt %s -p 'assign-layouts{panel-width=64}' | filecheck %s --check-prefix=NARROW
// RUN: transroad-opt %s -p assign-layouts | filecheck %s --check-prefix=NO_PANELS

// NO_PANELS-NOT: floordiv

!t = tensor<20x20xf32>
!heads = tensor<2x4x8xf32>

ge.variable @wide : !t
ge.variable @narrow : tensor<20x4xf32>

// CHECK-LABEL: @a_variable_is_packed
func.func @a_variable_is_packed(%x: !t) -> !t {
  %ref = ge.ref @wide : !ge.ref<!t>
  %w = ge.read %ref : !t
  %t = ge.transpose %w axes [1, 0] : !t
  // CHECK:      %[[PACKED:.+]] = ge.transdata %t : {{.*}} #ge.layout<d1 floordiv 16, d0, d1 mod 16>
  // CHECK-NEXT: ge.matmul %x, %[[PACKED]]
  %y = ge.matmul %x, %t : !t
  func.return %y : !t
}

// NARROW-LABEL: @a_narrow_variable_gets_narrow_panels
func.func @a_narrow_variable_gets_narrow_panels(%x: !t) -> !t {
  %ref = ge.ref @wide : !ge.ref<!t>
  %w = ge.read %ref : !t
  %y = ge.matmul %x, %w : !t  // NARROW: #ge.layout<d1 floordiv 32, d0, d1 mod 32>
  func.return %y : !t
}

// CHECK-LABEL: @a_matrix_is_packed_before_it_is_repeated
func.func @a_matrix_is_packed_before_it_is_repeated(%x: tensor<9x20x20xf32>) -> tensor<9x20x20xf32> {
  %ref = ge.ref @wide : !ge.ref<!t>
  %w = ge.read %ref : !t  // CHECK: %[[PACKED:.+]] = ge.transdata %w
  %b = ge.broadcast %w : !t to tensor<9x20x20xf32>  // CHECK-NEXT: %[[B:.+]] = ge.broadcast %[[PACKED]]
  %y = ge.matmul %x, %b : tensor<9x20x20xf32>       // CHECK-NEXT: ge.matmul %x, %[[B]]
  func.return %y : tensor<9x20x20xf32>
}

// CHECK-LABEL: @an_input_and_a_few_columns_are_not
func.func @an_input_and_a_few_columns_are_not(%x: !t) -> tensor<20x4xf32> {
  %ref = ge.ref @narrow : !ge.ref<tensor<20x4xf32>>
  %w = ge.read %ref : tensor<20x4xf32>
  %y = ge.matmul %x, %x : !t                                          // CHECK: ge.matmul %x, %x
  %z = ge.matmul %y, %w : (!t, tensor<20x4xf32>) -> tensor<20x4xf32>  // CHECK-NEXT: ge.matmul %y, %w
  func.return %z : tensor<20x4xf32>
}

// CHECK-LABEL: @heads_are_stored_side_by_side
func.func @heads_are_stored_side_by_side(%x: !heads) -> tensor<4x2x8xf32> {
  %y = ge.attention %x, %x, %x scale 1.0 : !heads  // CHECK-NEXT: -> tensor<2x4x8xf32, #ge.layout<d1, d0, d2>>
  %z = ge.transpose %y axes [1, 0, 2] : !heads to tensor<4x2x8xf32>
  func.return %z : tensor<4x2x8xf32>
}

// CHECK-LABEL: @rows_stay_contiguous
func.func @rows_stay_contiguous(%x: !t) -> !t {
  %y = ge.matmul %x, %x : !t  // CHECK-NEXT: ge.matmul %x, %x : tensor<20x20xf32>{{$}}
  %z = ge.transpose %y axes [1, 0] : !t
  func.return %z : !t
}

!last = tensor<4x6xf32, #ge.layout<d1, d0>>

// CHECK-LABEL: @a_gather_passes_on_the_innermost_axis_that_it_keeps
// CHECK: %kept = ge.exp {{.*}} to tensor<4x6xf32, #ge.layout<d1, d0>>
// CHECK: %picked = ge.exp %{{.*}} : tensor<4x6xf32>{{$}}
func.func @a_gather_passes_on_the_innermost_axis_that_it_keeps(%x: !last, %i: tensor<4x6xi64>) -> tensor<4x6xf32> {
  %0 = ge.gather %x, %i at [d0, i0] : (!last, tensor<4x6xi64>) -> tensor<4x6xf32>
  %kept = ge.exp %0 : tensor<4x6xf32>
  %1 = ge.gather %x, %i at [i0, d1] : (!last, tensor<4x6xi64>) -> tensor<4x6xf32>
  %picked = ge.exp %1 : tensor<4x6xf32>
  %y = ge.add %kept, %picked : tensor<4x6xf32>
  func.return %y : tensor<4x6xf32>
}
