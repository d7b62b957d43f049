// RUN: transroad-opt %s -p fuse-variables | filecheck %s

!t = tensor<8x8xf32>
!columns = tensor<8x8xf32, #ge.layout<d1, d0>>

// CHECK:      ge.variable @free : tensor<8x8xf32> road #ge.road<transdata to tensor<8x8xf32, #ge.layout<d1, d0>>> wanted
// CHECK-NEXT: ge.variable @fixed : tensor<8x8xf32> fixed rejected [#ge.road<transdata to tensor<8x8xf32, #ge.layout<d1, d0>>>]
ge.variable @free : !t
ge.variable @fixed : !t fixed

// CHECK-LABEL: @an_assign_goes_along_the_road
// CHECK:       %[[NEW:.+]] = ge.transdata %x
// CHECK-NEXT:  ge.assign %{{.*}}, %[[NEW]]
func.func @an_assign_goes_along_the_road(%x: !t) -> (!columns, !columns) {
  %free = ge.ref @free : !ge.ref<!t>
  %fixed = ge.ref @fixed : !ge.ref<!t>
  %a = ge.read %free : !t
  %b = ge.read %fixed : !t
  %0 = ge.transdata %a : !t to !columns
  %1 = ge.transdata %b : !t to !columns
  ge.assign %free, %x : !t
  func.return %0, %1 : !columns, !columns
}
