// RUN: transroad-opt %s -t triton | filecheck %s

// CHECK-LABEL: def causal_attention_stops_at_the_diagonal(
// CHECK:       BLOCK_J: tl.constexpr = 32
// CHECK:       for j_start in range(0, tl.minimum((pid + 1) * BLOCK_M, 256), BLOCK_J):
// CHECK:         tl.dot(q, tl.trans(keys))
// CHECK:         tl.where({{.*}}j[None, :] <= m[:, None]{{.*}}, scores, float("-inf"))
// CHECK-NEXT:    new_peak = tl.maximum(peak, tl.max(scores, 1))
// CHECK:         mixed = tl.dot(weights.to(values.dtype), values, mixed * decay[:, None])
kernel.func @causal_attention_stops_at_the_diagonal(%q: !kernel.buffer<bf16, 16384>, %keys: !kernel.buffer<bf16, 16384>, %values: !kernel.buffer<bf16, 16384>) -> (%y: !kernel.buffer<f32, 16384>) attention [m < 256, n < 64, k < 64, j < 256] schedule [flash_attention<warps = 4, stages = 2, m = 64, n = 64, k = 64, j = 32>] {
  %0 = kernel.load %q at [64*m + k] : bf16
  %1 = kernel.load %keys at [64*j + k] : bf16
  %2 = kernel.load %values at [64*j + n] : bf16
  %3 = kernel.attend %0, %1, %2 scale 0.125 causal : (bf16, bf16, bf16) -> f32
  kernel.store %y, %3 at [64*m + n]
}

// CHECK-LABEL: def a_causal_gradient_of_queries_stops_at_the_diagonal(
// CHECK:       for j_start in range(0, tl.minimum((pid + 1) * BLOCK_M, 256), BLOCK_J):
// CHECK:         tl.where({{.*}}j[None, :] <= m[:, None]{{.*}}, scores, float("-inf"))
// CHECK:         weights *= slopes - r
// CHECK:         gradient = tl.dot(weights.to({{.*}}.dtype), {{.*}}, gradient)
kernel.func @a_causal_gradient_of_queries_stops_at_the_diagonal(%x: !kernel.buffer<bf16, 16384>, %r: !kernel.buffer<f32, 256>) -> (%y: !kernel.buffer<f32, 16384>) attention_gradient [m < 256, n < 64, k < 64, j < 256, v < 64] schedule [flash_attention_gradient<warps = 4, stages = 2, m = 64, n = 64, k = 64, j = 32>] {
  %0 = kernel.load %x at [64*m + k] : bf16
  %1 = kernel.load %x at [64*j + k] : bf16
  %2 = kernel.load %x at [64*j + n] : bf16
  %3 = kernel.load %r at [m] : f32
  %4 = kernel.load %x at [64*m + v] : bf16
  %5 = kernel.load %x at [64*j + v] : bf16
  %6 = kernel.attend_gradient "query" %0, %1, %2, %3, %4, %5, %3 scale 0.125 causal : (bf16, bf16, bf16, f32, bf16, bf16, f32) -> f32
  kernel.store %y, %6 at [64*m + n]
}

// CHECK-LABEL: def a_causal_gradient_of_values_starts_at_the_diagonal(
// CHECK:       for j_start in range(pid * BLOCK_M // BLOCK_J * BLOCK_J, 256, BLOCK_J):
// CHECK:         tl.where({{.*}}j[None, :] >= m[:, None]{{.*}}, scores, float("-inf"))
// CHECK-NOT:     slopes
// CHECK:         gradient = tl.dot(
kernel.func @a_causal_gradient_of_values_starts_at_the_diagonal(%x: !kernel.buffer<bf16, 16384>, %r: !kernel.buffer<f32, 256>) -> (%y: !kernel.buffer<f32, 16384>) attention_gradient [m < 256, n < 64, k < 64, j < 256] schedule [flash_attention_gradient<warps = 4, stages = 2, m = 64, n = 64, k = 64, j = 32>] {
  %0 = kernel.load %x at [64*m + k] : bf16
  %1 = kernel.load %x at [64*j + k] : bf16
  %2 = kernel.load %x at [64*j + n] : bf16
  %3 = kernel.load %r at [j] : f32
  %4 = kernel.attend_gradient "value" %0, %1, %2, %3 scale 0.125 causal : (bf16, bf16, bf16, f32) -> f32
  kernel.store %y, %4 at [64*m + n]
}

// CHECK-LABEL: def only_the_diagonal_is_masked(
// CHECK:       m_block = 4 - 1 - pid
// CHECK:       in range(0, tl.minimum(m_block * BLOCK_M // BLOCK_J * BLOCK_J, 256), BLOCK_J):
// CHECK-NOT:     <= m[:, None]
// CHECK:       in range(m_block * BLOCK_M // BLOCK_J * BLOCK_J, tl.minimum((m_block + 1) * BLOCK_M, 256), BLOCK_J):
// CHECK:         <= m[:, None]
kernel.func @only_the_diagonal_is_masked(%x: !kernel.buffer<bf16, 16384>) -> (%y: !kernel.buffer<f32, 16384>) attention [m < 256, n < 64, k < 64, j < 256] schedule [flash_attention<warps = 4, stages = 2, m = 64, n = 64, k = 64, j = 32, peeled, last_first>] {
  %0 = kernel.load %x at [64*m + k] : bf16
  %1 = kernel.load %x at [64*j + k] : bf16
  %2 = kernel.load %x at [64*j + n] : bf16
  %3 = kernel.attend %0, %1, %2 scale 0.125 causal : (bf16, bf16, bf16) -> f32
  kernel.store %y, %3 at [64*m + n]
}
