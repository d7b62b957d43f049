"""Each lowered operator by itself, beside eager. It fails if one takes over twice as long."""

import argparse
import logging
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import transroad
from benchmarks import machine
from benchmarks.operator_cases import Case, WithGradient, cases
from benchmarks.timing import call_ms
from transroad import Report

CLIFF = 2


class Applied(torch.nn.Module):
    def __init__(self, function: Callable, arguments: tuple):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(x for x in arguments if isinstance(x, nn.Parameter))
        self.others = [None if type(x) is Tensor else (x,) for x in arguments]

    def forward(self, *tensors: Tensor) -> object:
        given = iter(tensors)
        return self.function(*(next(given) if x is None else x[0] for x in self.others))


def contenders(
    case: Case,
) -> tuple[Callable[[], object], Callable[[], object], Callable[[], Report]]:
    """Ours, eager's, and what gives our report."""
    function, arguments = case
    if not isinstance(case, WithGradient):
        graph = transroad.Session().add_graph(Applied(function, arguments))
        tensors = [x for x in arguments if type(x) is Tensor]
        return partial(graph, *tensors), partial(function, *arguments), graph.explain

    @torch.enable_grad()
    def both_passes(forward: Callable) -> object:
        return torch.autograd.grad(y := forward(*arguments), arguments, y)

    torch.compiler.reset()
    fast = torch.compile(lambda *x: function(*x), backend="transroad", fullgraph=True)
    return partial(both_passes, fast), partial(both_passes, function), Report


def compare(case: Case, rounds: int) -> tuple[float, float, bool]:
    """Our time, eager's, and whether it is left to PyTorch."""
    *runs, report = contenders(case)
    turns = [[min(call_ms(run, "cpu") for _ in range(3)) for run in runs] for _ in range(rounds)]
    ours, eager = map(statistics.median, zip(*turns, strict=True))
    return ours, eager, bool(report().library_calls)


@torch.no_grad()
def main() -> bool:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cases whose names have one of these")
    parser.add_argument("--rounds", type=int, default=7)
    arguments, ratios = parser.parse_args(), {}
    logging.disable(logging.WARNING)
    print(machine.describe("cpu"))
    torch.manual_seed(0)
    for name, case in cases().items():
        if any(word in name for word in arguments.words or [""]):
            ours, eager, is_left = compare(case, arguments.rounds)
            ratios[name] = ours / eager
            note = ", left to PyTorch" if is_left else ""
            print(
                f"{name:36} {ours:8.3f} ms, {ours / eager:5.2f} of eager's time{note}", flush=True
            )
    cliffs = [name for name, ratio in ratios.items() if ratio > CLIFF]
    print(f"{len(ratios)} cases, median {statistics.median(ratios.values()):.2f}, cliffs: {cliffs}")
    return bool(cliffs)


if __name__ == "__main__":
    sys.exit(main())
