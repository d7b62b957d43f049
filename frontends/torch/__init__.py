"""PyTorch's ATen graphs, as `torch.compile` hands them over."""
