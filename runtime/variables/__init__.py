"""The variable store."""
