"""Back ends. Each spells out the kernel dialect, and decides only tiles, vectors and threads."""
