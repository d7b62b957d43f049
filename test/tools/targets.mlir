// RUN: transroad-opt %s -p compile -t triton | filecheck %s --check-prefix=TRITON
// RUN: transroad-opt %s -p 'compile{target=avx2}' | transroad-opt -t llvm | filecheck %s --check-prefix=LLVM
// RUN: transroad-opt %s -p 'compile{target=neon}' -t asm | filecheck %s --check-prefix=NEON
// RUN: transroad-opt %s -p fuse -t 'asm{target=neon}' | filecheck %s --check-prefix=NEON

// TRITON:      @triton.jit
// TRITON-NEXT: def mul_square(
// TRITON:        tl.load(
// TRITON:        tl.store(

// LLVM: define void @mul_square.vector_loop(
// LLVM:   fmul <8 x float>

// NEON: mul_square.vector_loop:
// NEON:   fmul v{{\d+}}.4s

func.func @main(%x: tensor<256xf32>) -> tensor<256xf32> {
  %square = ge.mul %x, %x : tensor<256xf32>
  func.return %square : tensor<256xf32>
}
