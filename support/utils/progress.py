"""Shows on a terminal that a long job is still going."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread
from time import monotonic
from typing import TextIO

DELAY = 2.0
"""Seconds before anything is shown."""

_CLEAR_LINE = "\r\x1b[K"


@contextmanager
def progress(job: str) -> Iterator[None]:
    """One line on standard error, which counts seconds and is erased at the end."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    done = Event()
    ticker = Thread(target=_tick, args=(job, sys.stderr, done), daemon=True)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()


def _tick(job: str, terminal: TextIO, done: Event) -> None:
    start = monotonic()
    if done.wait(DELAY):
        return
    while not done.is_set():
        line = f"transroad: {job}, {monotonic() - start:.0f} s"
        print(_CLEAR_LINE, line, sep="", end="", file=terminal, flush=True)
        done.wait(1)
    print(_CLEAR_LINE, end="", file=terminal, flush=True)
