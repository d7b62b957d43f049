"""The loops of each schedule, one algorithm a file."""
