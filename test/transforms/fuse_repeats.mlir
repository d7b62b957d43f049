// RUN: transroad-opt %s -p fuse --split-input-file | filecheck %s
// What is the same along a kernel's innermost axis stays out of that loop.

// A group's value is stored for each channel, so the channels stay one axis.
// CHECK: kernel.func {{.*}} pointwise [d0 < 4, d1 < 2]
// CHECK: kernel.func {{.*}} pointwise [d0 < 100, d1 < 8]
func.func @groups(%x: tensor<100x8xf32>, %scale: tensor<4x1xf32>) -> tensor<100x8xf32> {
  %root = ge.sqrt %scale : tensor<4x1xf32>
  %0 = ge.broadcast %root : tensor<4x1xf32> to tensor<4x2xf32>
  %1 = ge.reshape %0 : tensor<4x2xf32> to tensor<8xf32>
  %2 = ge.broadcast %1 : tensor<8xf32> to tensor<100x8xf32>
  %y = ge.mul %x, %2 : tensor<100x8xf32>
  func.return %y : tensor<100x8xf32>
}

// -----

// Not if it is read only a few times.
// CHECK: kernel.func {{.*}} pointwise [d0 < 3, d1 < 4, d2 < 2]
func.func @few_rows(%x: tensor<3x8xf32>, %scale: tensor<4x1xf32>) -> tensor<3x8xf32> {
  %root = ge.sqrt %scale : tensor<4x1xf32>
  %0 = ge.broadcast %root : tensor<4x1xf32> to tensor<4x2xf32>
  %1 = ge.reshape %0 : tensor<4x2xf32> to tensor<8xf32>
  %2 = ge.broadcast %1 : tensor<8xf32> to tensor<3x8xf32>
  %y = ge.mul %x, %2 : tensor<3x8xf32>
  func.return %y : tensor<3x8xf32>
}

// -----

!t = tensor<5x16xf32>

// An index that exists in every part of a concatenation is loaded and checked with no mask.
// CHECK:      %[[PART:.*]] = kernel.within at [d1, 16]
// CHECK-NEXT: %[[INDEX:.*]] = kernel.load %rows at [d0]
// CHECK-NEXT: %[[FINE:.*]] = kernel.check "index" %[[INDEX]] at [i0, 5]
// CHECK-NEXT: arith.andi %[[PART]], %[[FINE]]
func.func @beside(%x: !t, %rows: tensor<5x1xi64>) -> tensor<5x32xf32> {
  %i = ge.broadcast %rows : tensor<5x1xi64> to tensor<5x16xi64>
  %picked = ge.gather %x, %i at [i0, d1] : (!t, tensor<5x16xi64>) -> !t
  %y = ge.concat %picked, %x axes [1] : (!t, !t) -> tensor<5x32xf32>
  func.return %y : tensor<5x32xf32>
}

// -----

!t = tensor<5x16xf32>

// One that runs along the concatenated axis keeps its mask.
// CHECK:      %[[PART:.*]] = kernel.within at [d0, 5]
// CHECK-NEXT: %[[INDEX:.*]] = kernel.load %rows, %[[PART]] at [d0]
// CHECK-NEXT: kernel.check "index" %[[INDEX]], %[[PART]] at [i0, 5]
func.func @below(%x: !t, %rows: tensor<5x1xi64>) -> tensor<10x16xf32> {
  %i = ge.broadcast %rows : tensor<5x1xi64> to tensor<5x16xi64>
  %picked = ge.gather %x, %i at [i0, d1] : (!t, tensor<5x16xi64>) -> !t
  %y = ge.concat %picked, %x axes [0] : (!t, !t) -> tensor<10x16xf32>
  func.return %y : tensor<10x16xf32>
}

// -----

// A filter is converted once, also where it is widened after that.
// CHECK: kernel.func @transdata{{.*}} -> (%{{.*}}: !kernel.buffer<bf16, 72>)
// CHECK: kernel.func {{.*}} pointwise [d0 < 100,
func.func @widened_filter(%x: tensor<100x9x8xf32>, %w: tensor<9x8xbf16, #ge.layout<d1, d0>>) -> tensor<100x9x8xf32> {
  %0 = ge.transdata %w : tensor<9x8xbf16, #ge.layout<d1, d0>> to tensor<9x8xbf16>
  %1 = ge.cast %0 : tensor<9x8xbf16> to tensor<9x8xf32>
  %2 = ge.broadcast %1 : tensor<9x8xf32> to tensor<100x9x8xf32>
  %y = ge.mul %x, %2 : tensor<100x9x8xf32>
  func.return %y : tensor<100x9x8xf32>
}
