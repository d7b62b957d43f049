"""A whole module as Python that needs only torch and Triton: kernels, launchers and functions."""
