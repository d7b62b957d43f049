// RUN: transroad-opt %s -p fuse | filecheck %s

!x = tensor<8x32xf32>
!packed = tensor<32x128xf32, #ge.layout<d1 floordiv 64, d0, d1 mod 64>>
!pairs = tensor<32x128xbf16, #ge.layout<d1 floordiv 64, d0 floordiv 2, d1 mod 64, d0 mod 2>>

// CHECK: kernel.func @matmul_packed({{.*}}, %w: !kernel.buffer<f32, 4096, panels [64]>)
func.func @the_buffer_says_how_it_is_packed(%x: !x, %w: !packed) -> tensor<8x128xf32> {
  %packed = ge.matmul %x, %w : (!x, !packed) -> tensor<8x128xf32>
  func.return %packed : tensor<8x128xf32>
}

// CHECK: kernel.func @matmul_paired({{.*}}, %w: !kernel.buffer<bf16, 4096, panels [64, 2]>)
func.func @rows_may_be_interleaved(%x: tensor<8x32xbf16>, %w: !pairs) -> tensor<8x128xf32> {
  %paired = ge.matmul %x, %w : (tensor<8x32xbf16>, !pairs) -> tensor<8x128xf32>
  func.return %paired : tensor<8x128xf32>
}

// CHECK: kernel.func @matmul_cut({{.*}}, %w: !kernel.buffer<f32, 4096>)
func.func @a_slice_through_panels_is_not_packed(%x: !x, %w: !packed) -> tensor<8x64xf32> {
  %part = ge.slice %w starts [0, 3] steps [1, 1] : !packed to tensor<32x64xf32>
  %cut = ge.matmul %x, %part : (!x, tensor<32x64xf32>) -> tensor<8x64xf32>
  func.return %cut : tensor<8x64xf32>
}
