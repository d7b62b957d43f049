"""The definition of what IR means, in plain PyTorch: `graphs`, `kernels`, and `tasks` for all."""
