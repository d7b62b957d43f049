"""Traces a model of transformers for generation."""
