// RUN: transroad-opt %s -p fuse --split-input-file | filecheck %s

// A product that another kernel reads is stored once it is rounded, in half the bytes.
// CHECK-COUNT-2: kernel.func {{.*}} -> (%{{.*}}: !kernel.buffer<bf16, 64>) contraction
func.func @two_products(%a: tensor<8x8xbf16>, %b: tensor<8x8xbf16>) -> tensor<8x8xbf16> {
  %0 = ge.matmul %a, %b : (tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8xf32>
  %1 = ge.matmul %b, %a : (tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8xf32>
  %2 = ge.cast %0 : tensor<8x8xf32> to tensor<8x8xbf16>
  %3 = ge.cast %1 : tensor<8x8xf32> to tensor<8x8xbf16>
  %y = ge.add %2, %3 : tensor<8x8xbf16>
  func.return %y : tensor<8x8xbf16>
}

// -----

// Not if it is rounded only after the two have met.
// CHECK: kernel.func {{.*}} -> (%{{.*}}: !kernel.buffer<f32, 64>) contraction
func.func @one_rounding(%a: tensor<8x8xbf16>, %b: tensor<8x8xbf16>) -> tensor<8x8xbf16> {
  %0 = ge.matmul %a, %b : (tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8xf32>
  %1 = ge.matmul %b, %a : (tensor<8x8xbf16>, tensor<8x8xbf16>) -> tensor<8x8xf32>
  %2 = ge.add %0, %1 : tensor<8x8xf32>
  %y = ge.cast %2 : tensor<8x8xf32> to tensor<8x8xbf16>
  func.return %y : tensor<8x8xbf16>
}
