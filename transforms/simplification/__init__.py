"""Passes that bring a graph to its canonical form."""
