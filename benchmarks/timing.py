"""Timing that treats every contender alike on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

TURN_MS = 100
"""Long enough that short calls are timed many times, and short enough to interleave finely."""


def call_ms(run: Callable[[], object], device: str) -> float:
    """The time of one call, until the device has finished it."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return (time.perf_counter() - start) * 1e3


def turn_ms(run: Callable[[], object], device: str) -> float:
    """The median time of a call during one contender's turn."""
    run()  # Untimed: the last contender's data fills the caches, and its threads may still spin.
    times: list[float] = []
    while sum(times) < TURN_MS:
        times.append(call_ms(run, device))
    return statistics.median(times)


def median_ms(
    runs: Mapping[str, Callable[[], object]], rounds: int, device: str
) -> dict[str, float]:
    """Each contender's median over rounds, in each of which they all take a turn."""
    turns: dict[str, list[float]] = {name: [] for name in runs}
    # A recompile would time the compiler, and would silently unfreeze frozen Inductor.
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(rounds):
            for name, run in runs.items():
                turns[name].append(turn_ms(run, device))
    return {name: statistics.median(times) for name, times in turns.items()}


def show_times(
    title: str,
    runs: Mapping[str, Callable[[], object]],
    rounds: int,
    pairs: Mapping[str, str | None],
) -> None:
    """`pairs` gives the peer of some of the runs."""
    times = median_ms(runs, rounds, "cpu")
    print(f"{title}: {', '.join(f'{name} {ms:.2f} ms' for name, ms in times.items())}")
    for ours, peer in pairs.items():
        if ours in times and peer in times:
            print(f"  {ours}: {times[peer] / times[ours]:.2f}x {peer}", flush=True)
