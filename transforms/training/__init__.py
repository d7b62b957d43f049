"""Passes that turn gradients into a whole step of training."""
