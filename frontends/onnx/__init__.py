"""ONNX models as `ge` graphs."""
