// RUN: transroad-opt %s -p assign-encodings | filecheck %s

// CHECK: @linear : {{.*}} encoding #ge.encoding<format = int8, order = [0, 1], summed = 1, group = 64>
ge.variable @linear : tensor<48x128xf32> precision "int8" preset
// CHECK: @k_major : {{.*}} encoding #ge.encoding<format = uint4, order = [1, 0], summed = 1, group = 32>
ge.variable @k_major : tensor<128x48xf32> precision "int4" preset
// CHECK: @filter : {{.*}} encoding #ge.encoding<format = fp8, order = [0, 2, 1], summed = 2, group = 64>
ge.variable @filter : tensor<32x20x3xf32> precision "fp8" preset
// A preset gives a table 8 bits.
// CHECK: @table : {{.*}} encoding #ge.encoding<format = int8, order = [0, 1], summed = 1, group = 32>
ge.variable @table : tensor<50x96xf32> precision "int4" preset
// CHECK: @thin_by_pattern : {{.*}} encoding #ge.encoding<format = int8
ge.variable @thin_by_pattern : tensor<128x4xf32> precision "int8"

// CHECK-NOT: encoding
ge.variable @thin : tensor<128x4xf32> precision "int8" preset
ge.variable @lora_A : tensor<128x48xf32> precision "int8" preset
ge.variable @unasked : tensor<128x48xf32>
ge.variable @narrowed : tensor<128x48xf32> precision "bf16"
ge.variable @precise : tensor<128x48xf32> precision "int8"
ge.variable @cache : tensor<128x48xf32> precision "int8"
ge.variable @added : tensor<2x128xf32> precision "int8"

!x = tensor<2x128xf32>
!w = tensor<128x48xf32>
!thin = tensor<128x4xf32>
!y = tensor<2x48xf32>

func.func @main(%x: !x, %image: tensor<1x20x8xf32>, %ids: tensor<2x96xi64>, %new: !w) {
  %linear_ref = ge.ref @linear : !ge.ref<tensor<48x128xf32>>
  %linear = ge.read %linear_ref : tensor<48x128xf32>
  %transposed = ge.transpose %linear axes [1, 0] : tensor<48x128xf32> to !w
  %0 = ge.matmul %x, %transposed : (!x, !w) -> !y

  %k_major_ref = ge.ref @k_major : !ge.ref<!w>
  %k_major = ge.read %k_major_ref : !w
  %by_k_major = ge.matmul %x, %k_major : (!x, !w) -> !y

  %thin_by_pattern_ref = ge.ref @thin_by_pattern : !ge.ref<!thin>
  %thin_by_pattern = ge.read %thin_by_pattern_ref : !thin
  %by_thin_by_pattern = ge.matmul %x, %thin_by_pattern : (!x, !thin) -> tensor<2x4xf32>

  %thin_ref = ge.ref @thin : !ge.ref<!thin>
  %thin = ge.read %thin_ref : !thin
  %by_thin = ge.matmul %x, %thin : (!x, !thin) -> tensor<2x4xf32>

  %lora_A_ref = ge.ref @lora_A : !ge.ref<!w>
  %lora_A = ge.read %lora_A_ref : !w
  %by_lora_A = ge.matmul %x, %lora_A : (!x, !w) -> !y

  %unasked_ref = ge.ref @unasked : !ge.ref<!w>
  %unasked = ge.read %unasked_ref : !w
  %by_unasked = ge.matmul %x, %unasked : (!x, !w) -> !y

  %narrowed_ref = ge.ref @narrowed : !ge.ref<!w>
  %narrowed = ge.read %narrowed_ref : !w
  %by_narrowed = ge.matmul %x, %narrowed : (!x, !w) -> !y

  %precise_ref = ge.ref @precise : !ge.ref<!w>
  %precise = ge.read %precise_ref : !w
  %by_precise = ge.matmul %x, %precise keeps_precision : (!x, !w) -> !y

  %cache_ref = ge.ref @cache : !ge.ref<!w>
  %cache = ge.read %cache_ref : !w
  %by_cache = ge.matmul %x, %cache : (!x, !w) -> !y
  ge.assign %cache_ref, %new : !w

  %filter_ref = ge.ref @filter : !ge.ref<tensor<32x20x3xf32>>
  %filter = ge.read %filter_ref : tensor<32x20x3xf32>
  %1 = ge.convolution %image, %filter strides [1] padding [0] dilations [1] : (tensor<1x20x8xf32>, tensor<32x20x3xf32>) -> tensor<1x32x6xf32>

  %table_ref = ge.ref @table : !ge.ref<tensor<50x96xf32>>
  %table = ge.read %table_ref : tensor<50x96xf32>
  %2 = ge.gather %table, %ids at [i0, d1] : (tensor<50x96xf32>, tensor<2x96xi64>) -> tensor<2x96xf32>

  %added_ref = ge.ref @added : !ge.ref<!x>
  %added = ge.read %added_ref : !x
  %3 = ge.add %x, %added : !x
  func.return
}
