"""From a functional ATen graph to `ge` functions, and the glue between them."""
