"""A Session in one file. `archive` is the container, and `manifest` describes its tensors."""
