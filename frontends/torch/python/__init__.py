"""The Python state that traced code reads and writes, which its graph does not show.

What the code has read becomes a guard, and what it has written an effect that each call replays.
"""
