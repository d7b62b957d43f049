"""Fusion: choose the roots, group them into kernels, and write each kernel's body."""
