"""A thin layer over llvmlite: values, control flow and elementary functions."""
