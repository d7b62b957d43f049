"""Lets kernels compile, and tensors be read, side by side."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
MOST_THREADS = 8


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """No thread outlives the call, so a process may fork afterwards."""
    if (threads := min(cores(), MOST_THREADS, len(items))) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(threads, "transroad") as pool:
        return list(pool.map(work, items))
