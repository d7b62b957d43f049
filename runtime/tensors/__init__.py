"""Tensors at run time: their memory, their forms, and copies between them."""
