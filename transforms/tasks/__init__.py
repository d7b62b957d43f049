"""Passes from kernel calls to a plan that the runtime only reads."""
