// RUN: transroad-opt %s -p expand-encodings --split-input-file --verify-diagnostics | filecheck %s

!w = tensor<128x48xf32>
!x = tensor<2x128xf32>
!y = tensor<2x48xf32>

// CHECK:      ge.variable @w : tensor<128x48xf32>{{$}}
// CHECK-NEXT: ge.encoded {{.*}}@w
// CHECK-NEXT: ge.variable @"w:codes" : tensor<48x64xui8>
// CHECK-NEXT: ge.variable @"w:scales" : tensor<48x4xbf16>
ge.variable @w : !w encoding #ge.encoding<format = uint4, order = [1, 0], summed = 1, group = 32>

// CHECK-LABEL: @only_a_matmul_sees_the_codes
// CHECK:       %[[DECODED:.+]] = ge.decode {{.*}} format "uint4" group 32 rounds_activations
// CHECK-NEXT:  %[[WEIGHT:.+]] = ge.transpose %[[DECODED]]
// CHECK-NEXT:  ge.matmul %x, %[[WEIGHT]]
// CHECK-NEXT:  ge.mul %w, %w
func.func @only_a_matmul_sees_the_codes(%x: !x) -> (!y, !w) {
  %ref = ge.ref @w : !ge.ref<!w>
  %w = ge.read %ref : !w
  %y = ge.matmul %x, %w : (!x, !w) -> !y
  %penalty = ge.mul %w, %w : !w
  func.return %y, %penalty : !y, !w
}

// CHECK-LABEL: @an_assign_writes_all_three
// CHECK:       ge.assign %w_codes, %codes
// CHECK-NEXT:  ge.assign %w_scales
// CHECK-NEXT:  ge.assign %ref, %new
func.func @an_assign_writes_all_three(%new: !w) {
  %ref = ge.ref @w : !ge.ref<!w>
  ge.assign %ref, %new : !w
  func.return
}

// -----

!w = tensor<48x64xf32>
!rows = tensor<3x64xf32>

// CHECK-NOT: ge.variable @w :
// CHECK:     ge.variable @"w:codes" : tensor<48x64xi8>
ge.variable @w : !w encoding #ge.encoding<format = int8, order = [0, 1], summed = 1, group = 64> no_master

// CHECK-LABEL: @without_a_master_every_reader_decodes
// CHECK:       %[[DECODED:.+]] = ge.decode {{.*}} format "int8" group 64 :
// CHECK-NEXT:  ge.neg %[[DECODED]]
func.func @without_a_master_every_reader_decodes() -> !w {
  %ref = ge.ref @w : !ge.ref<!w>
  %w = ge.read %ref : !w
  %y = ge.neg %w : !w
  func.return %y : !w
}

// CHECK-LABEL: @only_the_written_rows_are_encoded
// CHECK-NOT:   ge.decode
// CHECK:       ge.max {{.*}} : tensor<3x1x64xf32> to tensor<3x1x1xf32>
// CHECK:       ge.scatter {{.*}} at [d0 + 5, d1] : (tensor<48x64xi8>, tensor<3x64xi8>)
// CHECK-NEXT:  ge.scatter {{.*}} at [d0 + 5, d1] : (tensor<48x1xbf16>, tensor<3x1xbf16>)
func.func @only_the_written_rows_are_encoded(%new: !rows) {
  %ref = ge.ref @w : !ge.ref<!w>
  %rows = ge.rows %ref start [5] : !ge.ref<!rows>
  ge.assign %rows, %new : !rows
  func.return
}

// -----

// CHECK: the variable 'w' cannot be trained, since it is quantized with no master
ge.variable @w : tensor<48x64xf32> trained encoding #ge.encoding<format = int8, order = [0, 1], summed = 1, group = 64> no_master

func.func @main() {
  func.return
}
