"""Lets the kernels of one build compile side by side."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")
MOST_THREADS = 8


class Batch:
    def __init__(self, pool: ThreadPoolExecutor, stack: ExitStack):
        self.pool, self.stack = pool, stack
        """What is entered on the `stack` lasts until all jobs are done."""
        self.jobs: list[Future[Any]] = []
        self.shared: dict[object, Any] = {}


CURRENT: ContextVar[Batch | None] = ContextVar("transroad.batch", default=None)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def side_by_side() -> Iterator[None]:
    """Ends when all that `start` was given meanwhile is done, and raises what that raised."""
    if CURRENT.get() is not None or cores() == 1:
        yield
        return
    with ExitStack() as stack:
        pool = ThreadPoolExecutor(min(cores(), MOST_THREADS), "transroad-compile")
        token = CURRENT.set(Batch(pool, stack))
        try:
            yield
            finish()
        finally:
            CURRENT.reset(token)
            pool.shutdown(cancel_futures=True)


def finish() -> None:
    for job in batch.jobs if (batch := CURRENT.get()) else ():
        job.result()


def start(work: Callable[[], T]) -> Callable[[], T]:
    """Gives a function that waits for the result. Outside a batch, the work is done at once."""
    if (batch := CURRENT.get()) is None:
        result = work()
        return lambda: result
    batch.jobs.append(job := batch.pool.submit(copy_context().run, work))
    # A batch that failed has dropped its jobs, but a kernel may live on in another build.
    return lambda: work() if job.cancelled() else job.result()
