"""Runs one workload on every contender, and tabulates the results."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import transroad
from benchmarks import training
from benchmarks.accuracy import max_error, tolerance
from benchmarks.contenders import OURS, PEERS, VARIANTS, Run
from benchmarks.timing import median_ms
from benchmarks.workloads import Inputs


@dataclass(frozen=True)
class Result:
    ms: float
    error: float
    right: bool
    run: Run


@torch.no_grad()
def compare(
    model: torch.nn.Module,
    inputs: Inputs,
    peers: Iterable[str],
    rounds: int,
    device: str,
    trains: bool = False,
    variants: Iterable[str] = (),
    before_timing: Callable[[], None] = lambda: None,
    **options: Any,
) -> dict[str, Result]:
    # Dynamo would take an earlier workload's shapes as a reason to make this one's dynamic.
    torch.compiler.reset()
    ours, theirs = (training.OURS, training.PEERS) if trains else (OURS, PEERS)
    ours = ours | {name: VARIANTS[name] for name in variants if not trains}
    runs = {name: build(model, inputs, device, **options) for name, build in ours.items()}
    for name in (name for name in peers if name in theirs):
        try:
            runs[name] = theirs[name](model, inputs, device)
        except Exception as error:  # A peer may lack a package, a C++ compiler or an operator.
            reason = str(error).strip().partition("\n")[0]
            print(f"  {name} is skipped: {type(error).__name__}: {reason}")
    eager = theirs["eager"](model, inputs, device)
    if trains:  # The first steps are checked, since contenders go on to take different numbers.
        expected, *found = ([run() for _ in range(4)] for run in (eager, *runs.values()))
    before_timing()
    times = median_ms(runs, rounds, device)
    # Last, so that the path that was timed is the one checked, graph replay included.
    if not trains:
        expected, *found = (run() for run in (eager, *runs.values()))
    errors = {name: max_error(x, expected) for name, x in zip(runs, found, strict=True)}
    return {
        name: Result(times[name], error, error <= tolerance(expected, name == "bf16"), runs[name])
        for name, error in errors.items()
    }


@torch.no_grad()
def roofline(run: Run, calls: int = 10) -> str:
    with transroad.profile() as profile:
        for _ in range(calls):
            run()
    return profile.roofline()


def table(results: Mapping[str, Result]) -> str:
    """A row for each contender, and a column of speed ratios for each of ours."""

    def ratios(ms: float) -> str:
        return "".join(f"{ms / results[name].ms:>19.2f}x" for name in OURS)

    columns = "".join(f"{name + ' speed':>20}" for name in OURS)
    lines = [f"  {'median ms':>24}{'error':>10}{columns}"]
    for name, result in results.items():
        row = f"  {name:<14}{result.ms:>10.3f}{result.error:>10.1e}{ratios(result.ms)}"
        lines.append(row if result.right else f"{row}  WRONG")
    if peers := [(r.ms, name) for name, r in results.items() if name in PEERS and r.right]:
        ms, name = min(peers)
        lines.append(f"  {f'fastest peer: {name}':<34}{ratios(ms)}")
    for name in (name for name in results if name in VARIANTS):
        speed = results["session"].ms / results[name].ms
        lines.append(f"  {name} has {speed:.2f}x the speed of the default Session")
    return "\n".join(lines)
