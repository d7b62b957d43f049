// RUN: transroad-opt %s -p call-vendor | filecheck %s

ge.symbol "n" typical 4096
!m = tensor<4096x4096xbf16>
!f = tensor<4096x4096xf32>
!b = tensor<2x2048x4096xbf16>

// CHECK-LABEL: @a_linear_layer_needs_no_kernel
// CHECK-NEXT:  %[[Y:.+]] = ge.library "aten.linear.default" %x, %w, %bias {{.*}} vendor
// CHECK-NEXT:  func.return %[[Y]]
func.func @a_linear_layer_needs_no_kernel(%x: !b, %w: !m, %bias: tensor<4096xbf16>) -> !b {
  %rows = ge.reshape %x : !b to !m
  %t = ge.transpose %w axes [1, 0] : !m to !m
  %0 = ge.matmul %rows, %t : (!m, !m) -> !f
  %1 = ge.cast %bias : tensor<4096xbf16> to tensor<4096xf32>
  %2 = ge.reshape %1 : tensor<4096xf32> to tensor<1x4096xf32>
  %3 = ge.broadcast %2 : tensor<1x4096xf32> to !f
  %4 = ge.add %0, %3 : !f
  %5 = ge.cast %4 : !f to !m
  %6 = ge.reshape %5 : !m to !b
  func.return %6 : !b
}

// CHECK-LABEL: @float32_only_with_tf32
// CHECK-NEXT:  ge.library "aten.matmul.default"
// CHECK-NEXT:  ge.matmul
func.func @float32_only_with_tf32(%x: !f) -> (!f, !f) {
  %0 = ge.matmul %x, %x tf32 : !f
  %1 = ge.matmul %x, %x : !f
  func.return %0, %1 : !f, !f
}

// CHECK-LABEL: @an_epilogue
// CHECK-NOT:   ge.library
func.func @an_epilogue(%x: !m) -> !m {
  %0 = ge.matmul %x, %x : !m
  %1 = ge.add %0, %x : !m
  func.return %1 : !m
}

// CHECK-LABEL: @a_prologue
func.func @a_prologue(%x: !m, %w: !f) -> !f {
  %0 = ge.cast %x : !m to !f
  %1 = ge.matmul %0, %w tf32 : !f
  func.return %1 : !f
}

!s = tensor<1024x1024xbf16>
!n = tensor<?x4096xbf16, #ge.sizes<n>>
!o = tensor<4096x4099xbf16>

// CHECK-NOT:   ge.library
// CHECK-LABEL: @small_or_perhaps_small_or_unaligned
// CHECK-NOT:   ge.library
func.func @small_or_perhaps_small_or_unaligned(%s: !s, %n: !n, %w: !m, %o: !o) -> (!s, !n, !o) {
  %0 = ge.matmul %s, %s : !s
  %1 = ge.matmul %n, %w : (!n, !m) -> !n
  %2 = ge.matmul %w, %o : (!m, !o) -> !o
  func.return %0, %1, %2 : !s, !n, !o
}
