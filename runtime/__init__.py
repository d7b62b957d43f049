"""Runs the task dialect's plan on a device. Passes decide; nothing here does."""
