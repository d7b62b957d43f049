// RUN: transroad-opt %s -p expand-rows | filecheck %s

!t = tensor<8x4xf32>
!rows = tensor<2x4xf32>
ge.symbol "n" typical 3

// CHECK-LABEL: @a_read_is_a_slice
// CHECK-NEXT:  %[[ALL:.+]] = ge.read %r
// CHECK-NEXT:  ge.slice %[[ALL]] starts [n, 0]
func.func @a_read_is_a_slice(%r: !ge.ref<!t>) -> !rows {
  %rows = ge.rows %r start [n] : !ge.ref<!rows>
  %y = ge.read %rows : !rows
  func.return %y : !rows
}

// CHECK-LABEL: @rows_of_rows_are_nested_scatters
// CHECK-NOT:   ge.rows
// CHECK:       %[[OUTER:.+]] = ge.slice %{{.+}} starts [3, 0]
// CHECK-NEXT:  %[[INNER:.+]] = ge.scatter %[[OUTER]], %x at [d0 + 1, d1]
// CHECK-NEXT:  %[[ALL:.+]] = ge.read %r
// CHECK-NEXT:  %[[NEW:.+]] = ge.scatter %[[ALL]], %[[INNER]] at [d0 + 3, d1]
// CHECK-NEXT:  ge.assign %r, %[[NEW]]
func.func @rows_of_rows_are_nested_scatters(%r: !ge.ref<!t>, %x: !rows) {
  %outer = ge.rows %r start [3] : !ge.ref<tensor<4x4xf32>>
  %inner = ge.rows %outer start [1] : !ge.ref<!rows>
  ge.assign %inner, %x : !rows
  func.return
}

// CHECK-LABEL: @a_whole_ref_is_left_alone
// CHECK-NEXT:  ge.assign %r, %x
// CHECK-NEXT:  func.return
func.func @a_whole_ref_is_left_alone(%r: !ge.ref<!t>, %x: !t) {
  ge.assign %r, %x : !t
  func.return
}
