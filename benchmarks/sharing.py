"""Lets several runs of the benchmark share a machine, since building is most of their time."""

import faulthandler
import fcntl
from pathlib import Path

BUILD_SECONDS = 330
"""All runs wait for the slowest build, so one that takes longer ends, and shows where it was."""


class SharedMachine:
    """Runs with the same `lock` file build side by side. Each is timed while the others wait."""

    def __init__(self, lock: Path | None):
        self._file = lock and lock.open("a")

    def start_building(self) -> None:
        if self._file:
            fcntl.flock(self._file, fcntl.LOCK_SH)
            faulthandler.dump_traceback_later(BUILD_SECONDS, exit=True)

    def start_timing(self) -> None:
        if self._file:
            faulthandler.cancel_dump_traceback_later()
            fcntl.flock(self._file, fcntl.LOCK_EX)
