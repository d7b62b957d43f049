"""Passes that choose how a convolution, a sum or attention is computed."""
