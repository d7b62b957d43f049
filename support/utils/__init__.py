"""Utilities that know nothing of compilers."""
