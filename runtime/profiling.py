"""Times each task."""

import json
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from transroad.support.files import write_text
from transroad.support.tables import table


@dataclass(frozen=True)
class Row:
    """One run of one task. Times are in seconds."""

    task: int
    name: str
    kind: str
    stream: int
    ops: Sequence[str]
    """The source ops that it does the work of."""
    where: str | None
    start: float
    duration: float
    thread: int = field(default_factory=threading.get_native_id)


@dataclass(repr=False)
class Profile:
    rows: list[Row] = field(default_factory=list)
    origin: float = field(default_factory=time.perf_counter)

    def save(self, path: str | os.PathLike[str]) -> None:
        """In the Chrome trace format, which Perfetto opens. Each stream is a track."""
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
