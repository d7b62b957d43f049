"""A step on a sparse embedding takes as long for a large table as for a small one."""

from functools import partial

import torch
from torch import nn

import transroad
from benchmarks import machine
from benchmarks.timing import median_ms
from benchmarks.training import Run, loss_fn

BATCH, IDS, WIDTH = 256, 16, 64


def step_on(rows: int, kind: type[torch.optim.Optimizer]) -> Run:
    """Each call has other ids, so the rows come from memory and not from a cache."""
    table = nn.Embedding(rows, WIDTH, sparse=True)
    model = nn.Sequential(table, nn.Flatten(), nn.Linear(IDS * WIDTH, 10))
    step = transroad.Session().add_train_step(model, loss_fn, kind(model.parameters(), lr=0.01))
    run = partial(step, y=torch.randint(10, (BATCH,)))
    return lambda: run(x=torch.randint(rows, (BATCH, IDS)))


def main() -> None:
    print(machine.describe("cpu"))
    for kind in (torch.optim.SGD, torch.optim.Adam):
        runs = {f"{rows:,} rows": step_on(rows, kind) for rows in (10_000, 1_000_000)}
        times = median_ms(runs, 15, "cpu")
        small, large = times.values()
        shown = ", ".join(f"{name} {ms:.3f} ms" for name, ms in times.items())
        print(f"{kind.__name__}: {shown}: {large / small:.2f}x")


if __name__ == "__main__":
    main()
