"""A Session in one file: `archive` is the container, and the other modules are its contents."""
