"""ONNX Runtime's attentions and rotary embeddings."""
