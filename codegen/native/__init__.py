"""The kernel dialect as explicitly vectorised LLVM IR, compiled in process."""
