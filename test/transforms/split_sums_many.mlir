// RUN: transroad-opt %s -p 'split-sums{pieces=264 shortest-part=256}' | filecheck %s

// CHECK-LABEL: @a_short_first_axis_gives_way_to_a_longer_one
// CHECK:       ge.sum {{.*}} : tensor<4x256x8x128xf32> to tensor<1x256x1x1xf32>
func.func @a_short_first_axis_gives_way_to_a_longer_one(%x: tensor<4x2048x128xf32>) -> tensor<1x1x1xf32> {
  %y = ge.sum %x axes [0, 1, 2] : tensor<4x2048x128xf32> to tensor<1x1x1xf32>
  func.return %y : tensor<1x1x1xf32>
}

// CHECK-LABEL: @a_filters_gradient_has_parts_enough_for_large_tiles
// CHECK:       ge.matmul {{.*}} -> tensor<16x128x576xf32>
func.func @a_filters_gradient_has_parts_enough_for_large_tiles(%a: tensor<128x65536xbf16>, %b: tensor<65536x576xbf16>) -> tensor<128x576xbf16> {
  %y = ge.matmul %a, %b : (tensor<128x65536xbf16>, tensor<65536x576xbf16>) -> tensor<128x576xbf16>
  func.return %y : tensor<128x576xbf16>
}
