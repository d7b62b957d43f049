// RUN: transroad-opt %s -p 'compile{target=amx}' | filecheck %s --check-prefixes=CHECK,AMX
// RUN: transroad-opt %s -p 'compile{target=avx2}' -t 'asm{target=avx2}' | filecheck %s --check-prefix AVX2
// RUN: transroad-opt %s -p 'compile{target=avx512_bf16}' -t 'asm{target=avx512_bf16}' | filecheck %s --check-prefix VNNI
// RUN: transroad-opt %s -p 'compile{target=neon_dotprod}' -t 'asm{target=neon_dotprod}' | filecheck %s --check-prefix NEON

// No float copy is derived, the codes are packed, and one kernel does all.
// CHECK-NOT:  ge.derived
// CHECK:      ge.variable @"w:codes" {{.*}} #ge.layout<d0 floordiv 64, d1 floordiv 4, d0 mod 64, d1 mod 4>
// CHECK-NEXT: ge.variable @"w:scales" {{.*}} #ge.layout<d0 floordiv 64, d1, d0 mod 64>
// CHECK-NEXT: kernel.func {{.*}} !kernel.buffer<i8, 16384, panels [64, 4]>
// AMX-SAME:   schedule [quantized_gemm<lanes = 16, mr = 16, nr = 64, dots = amx, kc = 64>, quantized_gemm<lanes = 16, mr = 6, nr = 64, dots = vnni, kc = 64>]
// CHECK:      kernel.decode {{.*}} format "int8" rounds_activations
// CHECK-NOT:  kernel.func

// `vpmaddubsw` would saturate on two whole bytes.
// AVX2-NOT: vpmaddubsw
// AVX2:     vpmaddwd
// AVX2-NOT: vpmaddubsw
// VNNI:     vpdpbusd
// NEON:     sdot

ge.symbol "m" typical 32
ge.variable @w : tensor<128x128xf32> precision "int8" no_master

!x = tensor<?x128xf32, #ge.sizes<m>>
!w = tensor<128x128xf32>

func.func @main(%x: !x) -> !x {
  %ref = ge.ref @w : !ge.ref<!w>
  %w = ge.read %ref : !w
  %transposed = ge.transpose %w axes [1, 0] : !w
  %y = ge.matmul %x, %transposed : (!x, !w) -> !x
  func.return %y : !x
}
