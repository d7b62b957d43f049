"""Runs a function of the task dialect, and decides nothing.

A `Program` is that function, read once for all shapes. Each call of an `Executable` borrows a
`Frame`, which has a `Workspace` and a `Binding` for each recent shape: the program's tasks,
prepared for the `Buffers` of that shape.
"""
