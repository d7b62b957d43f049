// RUN: transroad-opt %s -p fuse | filecheck %s
// Which masks attention computes for itself.

!keys = tensor<512x8xf32>

// CHECK-LABEL: func.func @only_what_is_known_of_each_key_is_stored(
// CHECK-NEXT:  %[[ROW:.*]] = kernel.call @lt{{.*}} tensor<1x512xi1>
// CHECK-NEXT:  kernel.call @attention{{.*}} %q, %k, %[[ROW]] :
// CHECK-NEXT:  func.return
func.func @only_what_is_known_of_each_key_is_stored(%q: !keys, %k: !keys, %ids: tensor<1x512xi64>) -> !keys {
  %zero = ge.constant 0.0 : tensor<512x512xf32>
  %hidden = ge.constant -inf : tensor<512x512xf32>
  %query = ge.index [d0] : tensor<512x512xi64>
  %key = ge.index [d1] : tensor<512x512xi64>
  %earlier = ge.le %key, %query : (tensor<512x512xi64>, tensor<512x512xi64>) -> tensor<512x512xi1>
  %none = ge.constant 0 : tensor<1x512xi64>
  %is_token = ge.lt %none, %ids : (tensor<1x512xi64>, tensor<1x512xi64>) -> tensor<1x512xi1>
  %tokens = ge.broadcast %is_token : tensor<1x512xi1> to tensor<512x512xi1>
  %seen = ge.and %earlier, %tokens : tensor<512x512xi1>
  %bias = ge.select %seen, %zero, %hidden : (tensor<512x512xi1>, tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
  %y = ge.attention %q, %k, %k, %bias scale 1.0 : (!keys, !keys, !keys, tensor<512x512xf32>) -> !keys
  func.return %y : !keys
}

// CHECK-LABEL: func.func @a_mask_of_few_queries_is_stored(
// CHECK-NEXT:  %bias = kernel.call {{.*}} tensor<1x512xf32>
// CHECK-NEXT:  kernel.call @attention{{.*}} %q, %k, %bias :
func.func @a_mask_of_few_queries_is_stored(%q: tensor<1x8xf32>, %k: !keys) -> tensor<1x8xf32> {
  %zero = ge.constant 0.0 : tensor<1x512xf32>
  %hidden = ge.constant -inf : tensor<1x512xf32>
  %query = ge.index [d0] : tensor<1x512xi64>
  %key = ge.index [d1] : tensor<1x512xi64>
  %seen = ge.le %key, %query : (tensor<1x512xi64>, tensor<1x512xi64>) -> tensor<1x512xi1>
  %bias = ge.select %seen, %zero, %hidden : (tensor<1x512xi1>, tensor<1x512xf32>, tensor<1x512xf32>) -> tensor<1x512xf32>
  %y = ge.attention %q, %k, %k, %bias scale 1.0 : (tensor<1x8xf32>, !keys, !keys, tensor<1x512xf32>) -> tensor<1x8xf32>
  func.return %y : tensor<1x8xf32>
}

// CHECK-LABEL: func.func @a_mask_that_reads_a_matrix_is_stored(
// CHECK-NEXT:  %bias = kernel.call {{.*}} tensor<512x512xf32>
// CHECK-NEXT:  kernel.call @attention{{.*}} %q, %k, %bias :
func.func @a_mask_that_reads_a_matrix_is_stored(%q: !keys, %k: !keys, %seen: tensor<512x512xi1>) -> !keys {
  %zero = ge.constant 0.0 : tensor<512x512xf32>
  %hidden = ge.constant -inf : tensor<512x512xf32>
  %bias = ge.select %seen, %zero, %hidden : (tensor<512x512xi1>, tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
  %y = ge.attention %q, %k, %k, %bias scale 1.0 : (!keys, !keys, !keys, tensor<512x512xf32>) -> !keys
  func.return %y : !keys
}

// CHECK-LABEL: func.func @a_dear_mask_is_stored(
// CHECK-NEXT:  %bias = kernel.call {{.*}} tensor<512x512xf32>
// CHECK-NEXT:  kernel.call @attention{{.*}} %q, %k, %bias :
func.func @a_dear_mask_is_stored(%q: !keys, %k: !keys) -> !keys {
  %zero = ge.constant 0.0 : tensor<512x512xf32>
  %hidden = ge.constant -inf : tensor<512x512xf32>
  %distance = ge.index [d0 - d1] : tensor<512x512xi64>
  %angle = ge.cast %distance : tensor<512x512xi64> to tensor<512x512xf32>
  %wave = ge.sin %angle : tensor<512x512xf32>
  %seen = ge.le %zero, %wave : (tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xi1>
  %bias = ge.select %seen, %zero, %hidden : (tensor<512x512xi1>, tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>
  %y = ge.attention %q, %k, %k, %bias scale 1.0 : (!keys, !keys, !keys, tensor<512x512xf32>) -> !keys
  func.return %y : !keys
}
