"""The interface through which a back end caches what it compiles."""

from collections.abc import Callable

Memo = Callable[[str, Callable[[], bytes]], bytes]
"""Takes a key and a function that makes its bytes, and may return cached bytes instead."""


def forget(key: str, make: Callable[[], bytes]) -> bytes:
    """The `Memo` that caches nothing."""
    return make()
