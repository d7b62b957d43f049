// RUN: transroad-opt %s -p assign-layouts | filecheck %s

!bytes = tensor<64x48xi8>
!floats = tensor<64x48xf32>
!scales = tensor<64x2xbf16>

ge.variable @bytes : !bytes
ge.variable @floats : !floats
ge.variable @scales : !scales

// CHECK-LABEL: @an_int8_weight_has_k_innermost
// CHECK:       %[[W:.+]] = ge.transdata %w {{.*}} #ge.layout<d1, d0>
// CHECK-NEXT:  ge.matmul %x, %[[W]]
func.func @an_int8_weight_has_k_innermost(%x: tensor<3x64xi8>) -> tensor<3x48xi32> {
  %ref = ge.ref @bytes : !ge.ref<!bytes>
  %w = ge.read %ref : !bytes
  %y = ge.matmul %x, %w : (tensor<3x64xi8>, !bytes) -> tensor<3x48xi32>
  func.return %y : tensor<3x48xi32>
}

// CHECK-LABEL: @an_int8_input_and_a_float_weight_are_left
// CHECK-NOT:   ge.transdata
func.func @an_int8_input_and_a_float_weight_are_left(%a: tensor<3x64xi8>, %b: !bytes, %x: tensor<3x64xf32>) -> (tensor<3x48xi32>, tensor<3x48xf32>) {
  %ref = ge.ref @floats : !ge.ref<!floats>
  %w = ge.read %ref : !floats
  %c = ge.matmul %a, %b : (tensor<3x64xi8>, !bytes) -> tensor<3x48xi32>
  %y = ge.matmul %x, %w : (tensor<3x64xf32>, !floats) -> tensor<3x48xf32>
  func.return %c, %y : tensor<3x48xi32>, tensor<3x48xf32>
}

// CHECK-LABEL: @codes_stay_in_rows_and_a_groups_scales_are_adjacent
// CHECK:       %[[SCALES:.+]] = ge.transdata %scales {{.*}} #ge.layout<d1, d0>
// CHECK-NEXT:  ge.decode %codes, %[[SCALES]], %zero_points
func.func @codes_stay_in_rows_and_a_groups_scales_are_adjacent(%x: tensor<3x48xf32>, %zero_points: !scales) -> tensor<3x64xf32> {
  %0 = ge.ref @bytes : !ge.ref<!bytes>
  %1 = ge.ref @scales : !ge.ref<!scales>
  %codes = ge.read %0 : !bytes
  %scales = ge.read %1 : !scales
  %w = ge.decode %codes, %scales, %zero_points format "int8" group 32 : (!bytes, !scales, !scales) -> !floats
  %t = ge.transpose %w axes [1, 0] : !floats to tensor<48x64xf32>
  %y = ge.matmul %x, %t : (tensor<3x48xf32>, tensor<48x64xf32>) -> tensor<3x64xf32>
  func.return %y : tensor<3x64xf32>
}
