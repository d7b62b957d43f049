// RUN: transroad-opt %s | filecheck %s
// A layout has one spelling, however it was written.

// CHECK: @nhwc : tensor<2x3x4x5xf32, #ge.layout<NHWC>>
ge.variable @nhwc : tensor<2x3x4x5xf32, #ge.layout<d0, d2, d3, d1>>

// CHECK: @tiles : tensor<2x3x4x5xf16, #ge.layout<NC1HWC0>>
ge.variable @tiles : tensor<2x3x4x5xf16, #ge.layout<NC1HWC0>>

// CHECK: @byte_tiles : tensor<2x3x4x5xi8, #ge.layout<NC1HWC0>>
ge.variable @byte_tiles : tensor<2x3x4x5xi8, #ge.layout<d0, d1 floordiv 32, d2, d3, d1 mod 32>>

// Floats have other tiles than bytes, so this has no name.
// CHECK: @wide_tiles : tensor<2x3x4x5xf16, #ge.layout<d0, d1 floordiv 32, d2, d3, d1 mod 32>>
ge.variable @wide_tiles : tensor<2x3x4x5xf16, #ge.layout<d0, d1 floordiv 32, d2, d3, d1 mod 32>>

// CHECK: @row_major : tensor<2x3xf32>{{$}}
ge.variable @row_major : tensor<2x3xf32, #ge.layout<d0, d1>>

// CHECK: @one_row : tensor<1x3xf32>{{$}}
ge.variable @one_row : tensor<1x3xf32, #ge.layout<d1, d0>>

// CHECK: @dense_strides(%x: tensor<2x3xf32>)
func.func @dense_strides(%x: tensor<2x3xf32, #ge.layout<strides [3, 1]>>) {
  func.return
}
