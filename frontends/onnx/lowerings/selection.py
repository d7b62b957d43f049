"""Operators whose results' sizes depend on data."""
