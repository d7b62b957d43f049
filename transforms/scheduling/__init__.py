"""Passes that choose each kernel's algorithm, tiles and packing. Back ends only spell them out."""
