// RUN: transroad-opt %s --split-input-file --verify-diagnostics -p canonicalize,fuse-transdata,fuse-variables,fuse-transdata,derive-variables | filecheck %s

// The situations that GraphEngine tests its variable passes on, with valid shapes. Here every op is
// right in every layout, so no reader or writer blocks a road, and only speed decides.

// Two equal readers, and an update that comes back through the inverse conversion.
// CHECK:       ge.variable @w {{.*}} road #ge.road<transdata to {{.*}}NC1HWC0>>> wanted
// CHECK-LABEL: @readers_and_writer_agree
// CHECK-NOT:   ge.transdata
// CHECK:       func.return
!t = tensor<1x17x4x4xf32>
!p = tensor<1x17x4x4xf32, #ge.layout<NC1HWC0>>
ge.variable @w : !t
func.func @readers_and_writer_agree(%x: !p) -> !p {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %a = ge.transdata %w : !t to !p
  %b = ge.transdata %w : !t to !p
  %y = ge.mul %a, %x : !p
  %new = ge.sub %b, %x : !p
  %back = ge.transdata %new : !p to !t
  ge.assign %r, %back : !t
  func.return %y : !p
}

// -----
// GraphEngine leaves @mixed alone, since its readers want two dtypes. Here a cast is no part of a
// road, so they agree.
// CHECK:       ge.variable @mixed : tensor<1x17x4x4xf32> road #ge.road<transdata to tensor<1x17x4x4xf32,
// CHECK-NEXT:  ge.variable @other : tensor<1x17x4x4xf32> road
// CHECK-LABEL: @readers_of_two_dtypes
// CHECK-NOT:   ge.transdata
// CHECK:       func.return
!t = tensor<1x17x4x4xf32>
!p = tensor<1x17x4x4xf32, #ge.layout<NC1HWC0>>
!h = tensor<1x17x4x4xf16, #ge.layout<NC1HWC0>>
ge.variable @mixed : !t
ge.variable @other : !t
func.func @readers_of_two_dtypes() -> (!p, !h, !p) {
  %r = ge.ref @mixed : !ge.ref<!t>
  %w = ge.read %r : !t
  %a = ge.transdata %w : !t to !p
  %half = ge.cast %w : !t to tensor<1x17x4x4xf16>
  %b = ge.transdata %half : tensor<1x17x4x4xf16> to !h
  %s = ge.ref @other : !ge.ref<!t>
  %v = ge.read %s : !t
  %c = ge.transdata %v : !t to !p
  func.return %a, %b, %c : !p, !h, !p
}

// -----
// GraphEngine changes nothing when the write comes from another dtype. Here only the cast stays.
// CHECK:       ge.variable @w {{.*}} road
// CHECK-LABEL: @a_write_from_another_dtype
// CHECK-NOT:   ge.transdata
// CHECK:       %[[WIDE:.+]] = ge.cast %x
// CHECK-NEXT:  ge.assign %{{.+}}, %[[WIDE]]
!t = tensor<1x17x4x4xf32>
!p = tensor<1x17x4x4xf32, #ge.layout<NC1HWC0>>
!h = tensor<1x17x4x4xf16, #ge.layout<NC1HWC0>>
ge.variable @w : !t
func.func @a_write_from_another_dtype(%x: !h) -> !p {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %a = ge.transdata %w : !t to !p
  %wide = ge.cast %x : !h to !p
  %back = ge.transdata %wide : !p to !t
  ge.assign %r, %back : !t
  func.return %a : !p
}

// -----
// GraphEngine stores the variable as float16, and loses its low bits. Here that is a derived copy.
// CHECK:       ge.variable @w : tensor<32x32xf32> road #ge.road<transdata to tensor<32x32xf32,
// CHECK-NEXT:  ge.derived @w.derived : tensor<32x32xf16, {{.*}} sources [@w]
// CHECK-LABEL: @a_conversion_and_then_a_cast
// CHECK-NEXT:  ge.ref @w.derived
// CHECK-NEXT:  ge.read
// CHECK-NEXT:  ge.matmul
// CHECK-NEXT:  ge.matmul
!t = tensor<32x32xf32>
!x = tensor<32x32xf16>
!p = tensor<32x32xf32, #ge.layout<FRACTAL_NZ>>
!h = tensor<32x32xf16, #ge.layout<FRACTAL_NZ>>
ge.variable @w : !t
func.func @a_conversion_and_then_a_cast(%x: !x) -> !x {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %a = ge.transdata %w : !t to !p
  %b = ge.transdata %w : !t to !p
  %c = ge.cast %a : !p to !h
  %d = ge.cast %b : !p to !h
  %y = ge.matmul %x, %c : (!x, !h) -> !x
  %z = ge.matmul %y, %d : (!x, !h) -> !x
  func.return %z : !x
}

// -----
// A reshape joins the road when a conversion follows it.
// CHECK:       ge.variable @w {{.*}} road #ge.road<reshape to tensor<12x32xf32>, transdata to
// CHECK-LABEL: @a_reshaped_weight
// CHECK-NEXT:  ge.ref @w : !ge.ref<tensor<12x32xf32, #ge.layout
// CHECK-NEXT:  ge.read
// CHECK-NEXT:  ge.matmul
!t = tensor<192x2xf32>
!m = tensor<12x32xf32>
!p = tensor<12x32xf32, #ge.layout<FRACTAL_NZ>>
ge.variable @w : !t
func.func @a_reshaped_weight(%x: tensor<12x12xf32>) -> !m {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %m = ge.reshape %w : !t to !m
  %p = ge.transdata %m : !m to !p
  %y = ge.matmul %x, %p : (tensor<12x12xf32>, !p) -> !m
  func.return %y : !m
}

// -----
// NCHW and ND are one layout, so to relabel is nothing and needs no road.
// CHECK:       ge.variable @w : tensor<1x3x4x4xf32>{{$}}
// CHECK-LABEL: @a_relabelling
// CHECK-NOT:   ge.transdata
// CHECK:       func.return
!t = tensor<1x3x4x4xf32, #ge.layout<NCHW>>
!nd = tensor<1x3x4x4xf32, #ge.layout<ND>>
ge.variable @w : !t
func.func @a_relabelling() -> !nd {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %y = ge.transdata %w : !t to !nd
  func.return %y : !nd
}

// -----
// No graph is an error in GraphEngine. A module without functions just has nothing to do.
// CHECK: ge.variable @unused : tensor<f32>{{$}}
ge.variable @unused : tensor<f32>

// -----
// A legal first layer is kept, although the readers part ways after it.
// CHECK:       ge.variable @w {{.*}} road #ge.road<transdata to {{[^>]*}}>>> wanted{{$}}
// CHECK-LABEL: @readers_agree_on_one_layer
// CHECK-NOT:   ge.transdata
// CHECK:       func.return
!t = tensor<20x20xf32>
!p = tensor<20x20xf32, #ge.layout<FRACTAL_NZ>>
ge.variable @w : !t
func.func @readers_agree_on_one_layer(%x: !t) -> !t {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %p = ge.transdata %w : !t to !p
  %a = ge.matmul %x, %p : (!t, !p) -> !t
  %turned = ge.transpose %p axes [1, 0] : !p to !t
  %b = ge.matmul %a, %turned : !t
  func.return %b : !t
}

// -----
// The conversion before a write stays for its other user, and the write goes around it.
// CHECK-LABEL: @a_write_back_has_another_user
// CHECK:       %[[BACK:.+]] = ge.transdata %x
// CHECK:       ge.assign %{{.+}}, %x
// CHECK-NEXT:  func.return %{{.+}}, %[[BACK]]
!t = tensor<20x20xf32>
!p = tensor<20x20xf32, #ge.layout<FRACTAL_NZ>>
ge.variable @w : !t
func.func @a_write_back_has_another_user(%x: !p) -> (!p, !t) {
  %r = ge.ref @w : !ge.ref<!t>
  %w = ge.read %r : !t
  %p = ge.transdata %w : !t to !p
  %back = ge.transdata %x : !p to !t
  ge.assign %r, %back : !t
  func.return %p, %back : !p, !t
}

// -----
// CHECK: unknown variable 'wieght'
ge.variable @weight : tensor<f32>
func.func @a_misspelt_ref() {
  %0 = ge.ref @wieght : !ge.ref<tensor<f32>>
  func.return
}

// -----
// CHECK: unknown variable 'weight'
func.func @an_absent_variable() {
  %0 = ge.ref @weight : !ge.ref<tensor<f32>>
  func.return
}
