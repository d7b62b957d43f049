"""Back ends. Each spells out a kernel as its schedule says, and chooses nothing."""
