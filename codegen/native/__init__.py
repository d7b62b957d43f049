"""Native kernels: the kernel dialect as explicit vector code in LLVM IR.

For each schedule, an `Algorithm` cuts the kernel's domain into items and writes the loops of one
item, in which a `Point` evaluates the body. `jit` compiles them, and a `segment` shares the items
out among threads.
"""
