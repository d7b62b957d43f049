"""How a back end is told to keep what it compiles."""

from collections.abc import Callable

Memo = Callable[[str, Callable[[], bytes]], bytes]
"""Takes a key and a way to make its bytes, and may answer with what it has kept."""


def forget(key: str, make: Callable[[], bytes]) -> bytes:
    return make()
