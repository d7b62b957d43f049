"""Passes that choose layouts, and remove the conversions between them."""
