"""Engines: each takes a `ge` module to something that can be called."""
