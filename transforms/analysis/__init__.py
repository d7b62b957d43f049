"""Facts about a module, which passes share."""
