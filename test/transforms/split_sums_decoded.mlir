// RUN: transroad-opt %s -p 'split-sums{pieces=264 shortest-part=256}' | filecheck %s
// RUN: transroad-opt %s -p split-sums | filecheck %s --check-prefix CPU

// CPU:     @parts_are_whole_groups
// CPU-NOT: ge.sum

// Eight parts would have three and a half groups each.
// CHECK-LABEL: @parts_are_whole_groups
// CHECK:       ge.matmul {{.*}} -> tensor<7x1x2048xf32>
func.func @parts_are_whole_groups(%x: tensor<1x3584xf32>, %codes: tensor<2048x1792xui8>, %scales: tensor<2048x28xf32>) -> tensor<1x2048xf32> {
  %w = ge.decode %codes, %scales, %scales format "uint4" group 128 : (tensor<2048x1792xui8>, tensor<2048x28xf32>, tensor<2048x28xf32>) -> tensor<2048x3584xf32>
  %t = ge.transpose %w axes [1, 0] : tensor<2048x3584xf32> to tensor<3584x2048xf32>
  %y = ge.matmul %x, %t : (tensor<1x3584xf32>, tensor<3584x2048xf32>) -> tensor<1x2048xf32>
  func.return %y : tensor<1x2048xf32>
}

// CHECK-LABEL: @a_row_with_one_scale_is_cut
// CHECK:       ge.matmul {{.*}} -> tensor<8x1x2048xf32>
func.func @a_row_with_one_scale_is_cut(%x: tensor<1x4096xf32>, %codes: tensor<2048x4096xui8>, %scales: tensor<2048x1xf32>) -> tensor<1x2048xf32> {
  %w = ge.decode %codes, %scales, %scales format "fp8" group 4096 : (tensor<2048x4096xui8>, tensor<2048x1xf32>, tensor<2048x1xf32>) -> tensor<2048x4096xf32>
  %t = ge.transpose %w axes [1, 0] : tensor<2048x4096xf32> to tensor<4096x2048xf32>
  %y = ge.matmul %x, %t : (tensor<1x4096xf32>, tensor<4096x2048xf32>) -> tensor<1x2048xf32>
  func.return %y : tensor<1x2048xf32>
}

// CHECK-LABEL: @few_bytes_of_codes_are_left
// CHECK-NOT:   ge.sum
func.func @few_bytes_of_codes_are_left(%x: tensor<1x2048xf32>, %codes: tensor<1024x1024xui8>, %scales: tensor<1024x64xf32>) -> tensor<1x1024xf32> {
  %w = ge.decode %codes, %scales, %scales format "uint4" group 32 : (tensor<1024x1024xui8>, tensor<1024x64xf32>, tensor<1024x64xf32>) -> tensor<1024x2048xf32>
  %t = ge.transpose %w axes [1, 0] : tensor<1024x2048xf32> to tensor<2048x1024xf32>
  %y = ge.matmul %x, %t : (tensor<1x2048xf32>, tensor<2048x1024xf32>) -> tensor<1x1024xf32>
  func.return %y : tensor<1x1024xf32>
}

// CHECK-LABEL: @a_sum_across_groups_is_left
// CHECK-NOT:   ge.sum
func.func @a_sum_across_groups_is_left(%x: tensor<1x8192xf32>, %codes: tensor<8192x512xi8>, %scales: tensor<8192x8xf32>) -> tensor<1x512xf32> {
  %w = ge.decode %codes, %scales, %scales format "int8" group 64 : (tensor<8192x512xi8>, tensor<8192x8xf32>, tensor<8192x8xf32>) -> tensor<8192x512xf32>
  %y = ge.matmul %x, %w : (tensor<1x8192xf32>, tensor<8192x512xf32>) -> tensor<1x512xf32>
  func.return %y : tensor<1x512xf32>
}
