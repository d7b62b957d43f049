"""What the runtime costs: the time of a call and of a task, and the size of the arena."""

import argparse
from functools import partial

import torch
from xdsl.dialects.builtin import ModuleOp

import transroad
from benchmarks import machine
from benchmarks.timing import median_ms
from benchmarks.workloads import WORKLOADS
from transroad.dialects import task
from transroad.support.index import evaluate

REPEATS = 200
TASKS = 33


class Chain(torch.nn.Module):
    """Each layer is a kernel of its own."""

    def __init__(self, layers: int):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


def repeat(function, x: torch.Tensor) -> None:
    for _ in range(REPEATS):
        function(x)


def peak_live_bytes(module: ModuleOp) -> int:
    """The most that the arena's temporaries take at any one task."""
    time = {op: position for position, op in enumerate(module.walk())}
    lives = [
        ([time[use.operation] for use in op.result.uses], evaluate(op.size, {}))
        for op in time
        if isinstance(op, task.AllocOp) and op.offset
    ]
    return max(
        sum(size for uses, size in lives if min(uses) <= t <= max(uses)) for t in time.values()
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead", description=__doc__)
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    print(machine.describe("cpu"))
    session, x = transroad.Session(), torch.randn(4, 4)
    add = partial(session.add_graph, example=((x,), {}))
    graphs = {
        "eager relu": torch.relu,
        "one kernel": add(torch.nn.ReLU()),
        "one layer": add(Chain(1), prefix="short."),
        "many layers": add(Chain(TASKS), prefix="long."),
    }
    assert [graphs[name].explain().kernels for name in list(graphs)[1:]] == [1, 1, TASKS]
    times = median_ms({name: partial(repeat, f, x) for name, f in graphs.items()}, 15, "cpu")
    times["each further task"] = (times.pop("many layers") - times.pop("one layer")) / (TASKS - 1)
    print("\nOn 16 elements")
    for name, ms in times.items():
        print(f"  {name:<20}{ms * 1e3 / REPEATS:>8.2f} us{ms / times['eager relu']:>8.2f} relus")

    model, inputs = WORKLOADS["minilm-8"].load("cpu", arguments.random_weights)
    graph = session.add_graph(model, example=((), inputs))
    report = graph.explain()
    arena, live = report.workspace_bytes, peak_live_bytes(*report.modules)
    print(f"\nminilm-8: an arena of {arena:,} bytes, {arena / live:.2f}x the peak of live bytes")


if __name__ == "__main__":
    main()
