// RUN: transroad-opt %s --split-input-file -p fuse-variables,fuse-transdata | filecheck %s

// A transpose before the conversion is part of the layout, and no step of its own.
// CHECK:       ge.variable @w {{.*}} road #ge.road<transdata to tensor<20x40xf32, #ge.layout<d0 floordiv 16, d1 floordiv 16, d1 mod 16, d0 mod 16>>> wanted
// CHECK-LABEL: @a_transposed_weight
// CHECK-NOT:   ge.transdata
// CHECK:       func.return
!t = tensor<20x40xf32>
!p = tensor<40x20xf32, #ge.layout<FRACTAL_NZ>>
ge.variable @w : !t
func.func @a_transposed_weight(%x: !t) -> tensor<20x20xf32> {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %t = ge.transpose %w axes [1, 0] : !t to tensor<40x20xf32>
  %p = ge.transdata %t : tensor<40x20xf32> to !p
  %y = ge.matmul %x, %p : (!t, !p) -> tensor<20x20xf32>
  func.return %y : tensor<20x20xf32>
}

// -----
// CHECK:       ge.variable @w {{.*}}#ge.layout<FRACTAL_NZ>>> wanted rejected [#ge.road<transdata to tensor<40x40xf32, #ge.layout<FRACTAL_ZZ>
// CHECK-LABEL: @the_busier_reader_wins
// CHECK:       %[[W:.+]] = ge.read
// CHECK-NEXT:  ge.transdata %[[W]]
// CHECK-NEXT:  ge.matmul %x, %[[W]]
!t = tensor<40x40xf32>
!nz = tensor<40x40xf32, #ge.layout<FRACTAL_NZ>>
!zz = tensor<40x40xf32, #ge.layout<FRACTAL_ZZ>>
ge.variable @w : !t
func.func @the_busier_reader_wins(%x: !t) -> (!t, !zz) {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %zz = ge.transdata %w : !t to !zz
  %nz = ge.transdata %w : !t to !nz
  %y = ge.matmul %x, %nz : (!t, !nz) -> !t
  func.return %y, %zz : !t, !zz
}

// -----
// CHECK:       ge.variable @w {{.*}} fixed road #ge.road<transdata to tensor<40x40xf32, #ge.layout<d1, d0>>> rejected [#ge.road<transdata to
// CHECK-LABEL: @a_fixed_road_is_replayed
// CHECK-NEXT:  ge.ref @w : !ge.ref<tensor<40x40xf32, #ge.layout<d1, d0>>>
// CHECK-NEXT:  ge.read
// CHECK-NEXT:  ge.transdata
!t = tensor<40x40xf32>
!nz = tensor<40x40xf32, #ge.layout<FRACTAL_NZ>>
ge.variable @w : !t held #ge.road<transdata to tensor<40x40xf32, #ge.layout<d1, d0>>> fixed
func.func @a_fixed_road_is_replayed() -> !nz {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %nz = ge.transdata %w : !t to !nz
  func.return %nz : !nz
}

// -----
// CHECK:      ge.variable @w {{.*}} road
// CHECK-NEXT: ge.variable @momentum {{.*}} road
// CHECK-NEXT: ge.variable @unrelated : tensor<40x40xf32>{{$}}
!t = tensor<40x40xf32>
!nz = tensor<40x40xf32, #ge.layout<FRACTAL_NZ>>
ge.variable @w : !t
ge.variable @momentum : !t
ge.variable @unrelated : !t
func.func @state_follows_its_parameter(%x: !t) {
  %r = ge.ref @w : !ge.ref<!t>
  %s = ge.ref @momentum : !ge.ref<!t>
  %u = ge.ref @unrelated : !ge.ref<!t>
  %w = ge.read %r : !t
  %nz = ge.transdata %w : !t to !nz
  %y = ge.matmul %x, %nz : (!t, !nz) -> !t
  %old = ge.read %s : !t
  %m = ge.add %old, %y : !t
  %new = ge.sub %w, %m : !t
  ge.assign %s, %m : !t
  ge.assign %r, %new : !t
  ge.assign %u, %x : !t
  func.return
}

// -----
// A slice drops elements, so no road leads through one.
// CHECK: ge.variable @w : tensor<40x40xf32>{{$}}
// CHECK: ge.transdata
!t = tensor<40x40xf32>
!nz = tensor<20x40xf32, #ge.layout<FRACTAL_NZ>>
ge.variable @w : !t
func.func @a_part_is_converted() -> !nz {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %part = ge.slice %w starts [0, 0] steps [1, 1] : !t to tensor<20x40xf32>
  %nz = ge.transdata %part : tensor<20x40xf32> to !nz
  func.return %nz : !nz
}
