"""AOTAutograd: from an FX graph to functional graphs of Core ATen operators."""
