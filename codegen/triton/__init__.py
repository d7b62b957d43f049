"""The kernel dialect as Triton source."""
