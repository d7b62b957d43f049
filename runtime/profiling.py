"""Times each task."""

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from transroad.runtime.roofline import Limits
from transroad.support.errors import Error
from transroad.support.utils.files import write_text
from transroad.support.utils.tables import table


@dataclass(frozen=True)
class Row:
    """A task's run: its `name`, `kind` and `stream`, and `start` and `duration` in seconds."""

    task: int
    name: str
    kind: str
    stream: int
    ops: Sequence[str]
    """The source ops that it does the work of."""
    where: str | None
    """Its source line."""
    start: float
    duration: float
    thread: int = field(default_factory=threading.get_native_id)
    flops: int = 0
    """The floating-point operations of its matrix products."""
    bytes: int = 0
    """What it reads and writes, with each element counted once."""


@dataclass(repr=False)
class Profile:
    """What `profile()` records. It prints as a table of tasks."""

    rows: list[Row] = field(default_factory=list)
    """A `Row` for each run of a task other than an event."""
    origin: float = field(default_factory=time.perf_counter)
    measure: Callable[[], Limits | None] = lambda: None
    """Measures the limits of the device that ran last."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the Chrome trace format, which Perfetto opens. Each stream is a track."""
        events = [
            {
                "name": row.name,
                "cat": row.kind,
                "ph": "X",
                "ts": (row.start - self.origin) * 1e6,
                "dur": row.duration * 1e6,
                "pid": row.thread,
                "tid": row.stream,
                "args": {"task": row.task, "ops": ", ".join(row.ops), "where": row.where},
            }
            for row in self.rows
        ]
        write_text(path, json.dumps({"traceEvents": events}))

    def roofline(self, limits: Limits | None = None) -> str:
        """Each kernel's rates beside the device's limits, which are measured now unless given.

        Data that a cache holds can put a kernel above the limit of memory.
        """
        if not self.rows:
            raise Error("no task has run", hint="call a graph inside `with transroad.profile()`")
        if not (limits := limits or self.measure()):
            raise Error("no limits can be measured here", hint="profile native or GPU kernels")
        groups: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[row.name].append(row)

        def line(name: str, rows: Sequence[Row]) -> list[str]:
            seconds = sum(row.duration for row in rows) or 1e-9
            work = sum(row.flops for row in rows), sum(row.bytes for row in rows)
            least = sum(limits.seconds(row.flops, row.bytes) for row in rows)
            rates = (f"{amount / seconds / 1e9:.1f}" for amount in work)
            return [name, str(len(rows)), f"{seconds * 1e3:.3f}", *rates, f"{least / seconds:.0%}"]

        ordered = sorted(groups.items(), key=lambda item: -sum(row.duration for row in item[1]))
        top = ["limit", "", "", f"{limits.flops / 1e9:.1f}", f"{limits.bytes / 1e9:.1f}", ""]
        body = [top, line("all", self.rows), *(line(*item) for item in ordered)]
        return table(("task", "runs", "ms", "GFLOP/s", "GB/s", "of the limit"), body)

    def __repr__(self) -> str:
        """The tasks that took longest first, with those of one name together."""
        groups: dict[tuple[str, str], list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[row.name, row.kind].append(row)
        totals = {key: sum(row.duration for row in rows) for key, rows in groups.items()}
        body = [
            (
                *key,
                str(len(groups[key])),
                f"{total * 1e3:.3f}",
                " ".join(dict.fromkeys(groups[key][0].ops)),
            )
            for key, total in sorted(totals.items(), key=lambda item: -item[1])
        ]
        return table(("task", "kind", "runs", "ms", "ops"), body) or "no task has run"


ACTIVE: ContextVar[Profile | None] = ContextVar("transroad.profile", default=None)


@contextmanager
def profile() -> Iterator[Profile]:
    """Records the tasks of all graphs that this thread calls meanwhile. They run one at a time."""
    token = ACTIVE.set(recording := Profile())
    try:
        yield recording
    finally:
        ACTIVE.reset(token)
