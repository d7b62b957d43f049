"""Runs a function of the task dialect."""
