"""Runs processes side by side within a time budget, and sums up how each ended."""

import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field

GRACE_SECONDS = 20
"""For an interrupted part to print what it has found so far."""
MOST_LINES, LAST_LINES = 40, 5


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    telling: str
    """A pattern for the lines of its output that belong in a summary."""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    part: Part
    verdict: str
    seconds: float
    output: str

    @property
    def passed(self):
        return self.verdict == "passed"

    def summary(self):
        lines = [line for line in self.output.splitlines() if line.strip()]
        shown = [line.strip("=") for line in lines if re.search(self.part.telling, line)]
        if not shown and not self.passed:
            shown = lines[-LAST_LINES:]
        if (excess := len(shown) - MOST_LINES) > 0:
            shown[MOST_LINES - LAST_LINES : -LAST_LINES] = [f"... and {excess} more in the log"]
        heading = f"{self.part.name}: {self.verdict}, {self.seconds:.0f} s"
        return "\n  ".join([heading, *shown])


def run_parts(parts, seconds):
    """The `Outcome` of each. Those that still run after `seconds`, or at Ctrl-C, are stopped."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(parts)) as pool:
        futures = [pool.submit(_run, part, stop) for part in parts]
        try:
            wait(futures, seconds)
        finally:
            stop.set()
    return [future.result() for future in futures]


def _run(part, stop):
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                part.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **part.environment},
                process_group=0,  # Its workers are stopped with it.
            )
        except OSError as error:
            return Outcome(part, "FAILED to start", 0, str(error))
        verdict = _finish(process, stop)
        output.seek(0)
        return Outcome(part, verdict, time.monotonic() - start, output.read())


def _finish(process, stop):
    while process.poll() is None:
        if stop.wait(0.1):
            _interrupt(process)
            return "OUT OF TIME"
    return f"FAILED with status {process.returncode}" if process.returncode else "passed"


def _interrupt(process):
    os.killpg(process.pid, signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
