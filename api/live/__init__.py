"""Keeps a user's module and optimizer in step with the variables that a Session trains."""
