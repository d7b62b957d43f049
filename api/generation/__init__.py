"""Generating with a model of transformers."""
