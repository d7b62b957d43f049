"""Chains of matmuls beside the machine's limits. Each figure is a best time, as the limits are."""

from functools import partial

import torch
from torch import nn

import transroad
from benchmarks import machine
from benchmarks.timing import call_ms

CHAINS = [(2048, 2048, 1), (1024, 384, 4), (197, 768, 4), (1, 768, 24)]
"""Rows, a width, and the number of blocks that go to four times that width and back."""
ROUNDS, CALLS = 3, 15


@torch.no_grad()
def main() -> None:
    print(machine.describe("cpu"))
    for rows, width, blocks in CHAINS:
        wide = 4 * width if blocks > 1 else width
        pairs = [(width, wide), (wide, width)] * blocks
        model, x = nn.Sequential(*(nn.Linear(*pair) for pair in pairs)), torch.randn(rows, width)
        torch.compiler.reset()
        routes = {
            "session": transroad.Session().add_graph(model),
            "compile": torch.compile(model, backend="transroad"),
        }
        times, limits = {name: [] for name in routes}, []
        with transroad.profile() as profile:
            routes["session"](x)
        for _ in range(ROUNDS):
            limits.append(profile.measure())
            for name, run in routes.items():
                times[name] += [call_ms(partial(run, x), "cpu") for _ in range(CALLS)]
        weights = 2 * blocks * width * wide
        work, unit = (4 * weights, "GB/s") if rows == 1 else (2 * rows * weights, "GFLOP/s")
        limit = max(each.bytes if rows == 1 else each.flops for each in limits) / 1e9
        rates = {name: work / min(ms) / 1e6 for name, ms in times.items()}
        shares = (f"{name} {rate:.0f} ({rate / limit:.0%})" for name, rate in rates.items())
        print(f"{rows} x {wide} x {width}: {', '.join(shares)} of {limit:.0f} {unit}", flush=True)


if __name__ == "__main__":
    main()
