"""Keeps a tool from writing over a file that it reads."""

import os
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path

from transroad.support.errors import Error


def check_destinations(written: Sequence[Path], read: Iterable[tuple[Path, str]]) -> None:
    """Each file that is read comes with what it is to the user."""
    for path, other in combinations(written, 2):
        if _is_same_file(path, other):
            raise Error(f"{path} would be written twice", hint="give each option a file of its own")
    if not written:
        return  # `read` may be costly to list
    for source, what in read:
        for path in written:
            if _is_same_file(path, source):
                raise Error(f"{path} is {what}", hint="write to another file")


def _is_same_file(first: Path, second: Path) -> bool:
    """By any link or spelling, even if it is yet to be made. A device or a pipe is no file."""
    one, other = os.path.realpath(first), os.path.realpath(second)
    try:
        return os.path.samefile(one, other) and os.path.isfile(one)
    except OSError:
        return one == other and not os.path.exists(first)
