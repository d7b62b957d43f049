// RUN: transroad-opt %s -p 'attach-target{target=avx2}' | filecheck %s

// CHECK: builtin.module attributes {{.*}}"avx2"
func.func @main() {
  func.return
}
