// RUN: transroad-opt %s -p 'split-attention{pieces=16 shortest-part=256}' | filecheck %s
// RUN: transroad-opt %s -p split-attention | filecheck %s --check-prefix WHOLE

// WHOLE:     @parts_are_a_batch_axis
// WHOLE-NOT: ge.sum

!q = tensor<2x1x8xf32>
!k = tensor<2x1024x8xf32>

// CHECK-LABEL: @parts_are_a_batch_axis
// CHECK:       ge.reshape %k {{.*}} to tensor<2x4x256x8xf32>
// CHECK:       ge.attention {{.*}} -> (tensor<2x4x1x8xf32>, tensor<2x4x1xf32>)
// CHECK:       ge.sum {{.*}} axes [1]
func.func @parts_are_a_batch_axis(%q: !q, %k: !k) -> !q {
  %y = ge.attention %q, %k, %k scale 0.5 : (!q, !k, !k) -> !q
  func.return %y : !q
}

// CHECK-LABEL: @the_last_part_is_padded_and_masked
// CHECK:       ge.window %k {{.*}} to tensor<2x4x320x8xf32>
// CHECK:       ge.attention {{.*}}, tensor<2x4x1x320xf32>) ->
func.func @the_last_part_is_padded_and_masked(%q: !q, %k: tensor<2x1031x8xf32>) -> !q {
  %y = ge.attention %q, %k, %k scale 0.5 : (!q, tensor<2x1031x8xf32>, tensor<2x1031x8xf32>) -> !q
  func.return %y : !q
}

// CHECK-LABEL: @layers_look_through_their_mask_once
// CHECK:       ge.max {{.*}} axes [3]
// CHECK-NOT:   ge.max {{.*}} axes [3]
func.func @layers_look_through_their_mask_once(%q: !q, %k: !k, %mask: tensor<2x1x1024xf32>) -> !q {
  %x = ge.attention %q, %k, %k, %mask scale 0.5 : (!q, !k, !k, tensor<2x1x1024xf32>) -> !q
  %y = ge.attention %x, %k, %k, %mask scale 0.5 : (!q, !k, !k, tensor<2x1x1024xf32>) -> !q
  func.return %y : !q
}

// CHECK-LABEL: @causal_attention_is_left
// CHECK-NEXT:  ge.attention %q, %k, %k
func.func @causal_attention_is_left(%q: !q, %k: !k) -> !q {
  %y = ge.attention %q, %k, %k scale 0.5 causal : (!q, !k, !k) -> !q
  func.return %y : !q
}

// CHECK-LABEL: @few_keys_are_left
// CHECK-NEXT:  ge.attention %q, %k, %k
func.func @few_keys_are_left(%q: !q, %k: tensor<2x512x8xf32>) -> !q {
  %y = ge.attention %q, %k, %k scale 0.5 : (!q, tensor<2x512x8xf32>, tensor<2x512x8xf32>) -> !q
  func.return %y : !q
}

// CHECK-LABEL: @many_queries_are_left
// CHECK-NEXT:  ge.attention %k, %k, %k
func.func @many_queries_are_left(%k: !k) -> !k {
  %y = ge.attention %k, %k, %k scale 0.5 : (!k, !k, !k) -> !k
  func.return %y : !k
}

// CHECK-LABEL: @many_heads_are_left
// CHECK-NEXT:  ge.attention %q, %k, %k
func.func @many_heads_are_left(%q: tensor<9x1x8xf32>, %k: tensor<9x1024x8xf32>) -> tensor<9x1x8xf32> {
  %y = ge.attention %q, %k, %k scale 0.5 : (tensor<9x1x8xf32>, tensor<9x1024x8xf32>, tensor<9x1024x8xf32>) -> tensor<9x1x8xf32>
  func.return %y : tensor<9x1x8xf32>
}

// CHECK-LABEL: @heads_that_share_keys_become_rows
// CHECK:       ge.attention {{.*}} : (tensor<2x3x8xf32>, tensor<2x64x8xf32>, tensor<2x64x8xf32>)
func.func @heads_that_share_keys_become_rows(%q: tensor<6x1x8xf32>, %x: tensor<2x1x64x8xf32>) -> tensor<6x1x8xf32> {
  %repeated = ge.broadcast %x : tensor<2x1x64x8xf32> to tensor<2x3x64x8xf32>
  %k = ge.reshape %repeated : tensor<2x3x64x8xf32> to tensor<6x64x8xf32>
  %y = ge.attention %q, %k, %k scale 0.5 : (tensor<6x1x8xf32>, tensor<6x64x8xf32>, tensor<6x64x8xf32>) -> tensor<6x1x8xf32>
  func.return %y : tensor<6x1x8xf32>
}

// CHECK-LABEL: @heads_with_values_of_their_own_are_left
// CHECK:       ge.attention %q, %k, %v
func.func @heads_with_values_of_their_own_are_left(%q: !q, %x: tensor<1x64x8xf32>, %v: tensor<2x64x8xf32>) -> !q {
  %k = ge.broadcast %x : tensor<1x64x8xf32> to tensor<2x64x8xf32>
  %y = ge.attention %q, %k, %v scale 0.5 : (!q, tensor<2x64x8xf32>, tensor<2x64x8xf32>) -> !q
  func.return %y : !q
}
