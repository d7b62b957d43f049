"""Passes that move work out of a call and into the way that variables are stored."""
