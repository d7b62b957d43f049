"""Keeps Python's cycle collector out of a build.

IR is many small objects that live until the build ends. They set off full collections, each of
which walks all that PyTorch has imported. That adds a tenth to the build of a small transformer.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses automatic collection in the whole process, since Python has no narrower switch.

    Only the build that began a pause ends it, so builds that overlap can neither prolong it nor
    leave it on. It works through the threshold, so `gc.disable()` stays the user's to decide.
    """
    threshold = gc.get_threshold()[0]
    if threshold == 0:
        yield
        return
    try:
        gc.set_threshold(0)
        yield
    finally:
        if gc.get_threshold()[0] == 0:  # or else the user has set another meanwhile
            gc.set_threshold(threshold)
