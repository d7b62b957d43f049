// RUN: transroad-opt %s -p fuse --split-input-file | filecheck %s
// What the kernels that fusion makes hold.

// Views become offsets, and axes that run on in memory merge.
// CHECK:      pointwise [d0 < 4, d1 < 6]
// CHECK-NEXT: kernel.load %x at [4*d1 + d0]
// CHECK-NEXT: kernel.store %{{.+}} at [6*d0 + d1]
func.func @views(%x: tensor<2x3x4xf32>) -> tensor<24xf32> {
  %0 = ge.transpose %x axes [2, 0, 1] : tensor<2x3x4xf32> to tensor<4x2x3xf32>
  %1 = ge.reshape %0 : tensor<4x2x3xf32> to tensor<24xf32>
  func.return %1 : tensor<24xf32>
}

// -----
// Symbols become arguments, and narrow floats round after each op.
// CHECK:      pointwise [d0 < 3*s0] sizes [s0 = 8]
// CHECK:      arith.mulf {{.*}} : f32
// CHECK-NEXT: arith.truncf
// CHECK-NEXT: arith.extf
// CHECK-NEXT: arith.addf
// CHECK:      kernel.call {{.*}} sizes [n]
ge.symbol "n" typical 8
!t = tensor<?x3xbf16, #ge.sizes<n>>
func.func @narrow(%x: !t) -> !t {
  %0 = ge.mul %x, %x : !t
  %1 = ge.add %0, %x : !t
  func.return %1 : !t
}

// -----
// Each part of a concat is loaded only where it lies.
// CHECK:      %[[FIRST:.+]] = kernel.within at [d0, 2]
// CHECK-NEXT: kernel.load %x, %[[FIRST]] at [d0]
// CHECK:      %[[SECOND:.+]] = kernel.within at [d0 - 2, 3]
// CHECK-NEXT: kernel.load %y, %[[SECOND]] at [d0 - 2]
func.func @concat(%x: tensor<2xf32>, %y: tensor<3xf32>) -> tensor<5xf32> {
  %0 = ge.concat %x, %y axes [0] : (tensor<2xf32>, tensor<3xf32>) -> tensor<5xf32>
  func.return %0 : tensor<5xf32>
}

// -----
// A loaded index is checked before it is used.
// CHECK:      %[[ID:.+]] = kernel.load %ids
// CHECK-NEXT: %[[VALID:.+]] = kernel.check "index" %[[ID]] at [i0, 9]
// CHECK-NEXT: kernel.load %table, %[[ID]], %[[VALID]] at [i0]
func.func @gather(%table: tensor<9xf32>, %ids: tensor<4xi64>) -> tensor<4xf32> {
  %0 = ge.gather %table, %ids at [i0] : (tensor<9xf32>, tensor<4xi64>) -> tensor<4xf32>
  func.return %0 : tensor<4xf32>
}

// -----
// A divisor is checked unless it is a constant.
// CHECK-NOT: kernel.check
// CHECK:     arith.divsi
// CHECK:     kernel.check "division"
// CHECK:     arith.remsi
func.func @division(%x: tensor<4xi32>) -> tensor<4xi32> {
  %three = ge.constant 3 : tensor<4xi32>
  %0 = ge.div %x, %three : tensor<4xi32>
  %1 = ge.rem %x, %0 : tensor<4xi32>
  func.return %1 : tensor<4xi32>
}
