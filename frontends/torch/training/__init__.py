"""A model, a loss and an optimizer as the parts of one graph."""
