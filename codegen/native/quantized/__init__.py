"""Matmuls whose right operand is bytes: the codes of a quantized weight, or plain integers."""
