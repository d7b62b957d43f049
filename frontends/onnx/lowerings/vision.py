"""Operators for images: sampling a grid, and pooling regions."""
