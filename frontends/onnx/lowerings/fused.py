"""ONNX Runtime's fused operators, as compositions."""
