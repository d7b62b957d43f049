"""Passes that turn variables into codes and scales."""
