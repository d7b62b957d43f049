"""What changing shapes cost: MiniLM under torch.compile's default settings.

Counts the builds that 25 random shapes take. Then times the very first call on shapes never seen
before, against eager once it is warm on the same shape.
"""

import argparse
import itertools
import random
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import machine
from benchmarks.accuracy import max_error, tolerance
from benchmarks.models import MINILM
from benchmarks.timing import call_ms, turn_ms
from benchmarks.workloads import Inputs, tokens
from transroad.backend import Backend

BATCHES, LENGTHS = range(2, 10), range(5, 151)
FIRST_SHAPES, NEW_SHAPES = 25, 15


def padded_tokens(batch: int, length: int) -> Inputs:
    return tokens(batch, length, padded_from=length * 3 // 4)


def checked_ms(fast: Callable[..., object], inputs: Inputs, expected: object) -> float:
    """The time of a single call. Exits if that call's result is wrong."""
    results = []
    ms = call_ms(lambda: results.append(fast(**inputs)), "cpu")
    if (error := max_error(results[0], expected)) > tolerance(expected):
        sys.exit(f"Wrong result on {tuple(inputs['input_ids'].shape)} tokens: error {error:.1e}")
    return ms


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shapes", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="picks the shapes and the tokens")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    print(machine.describe("cpu"))

    model = MINILM.load(arguments.random_weights)
    backend = Backend()
    fast = torch.compile(model, backend=backend)
    torch.manual_seed(arguments.seed)
    shapes = list(itertools.product(BATCHES, LENGTHS))
    shapes = random.Random(arguments.seed).sample(shapes, FIRST_SHAPES + NEW_SHAPES)

    for batch, length in shapes[:FIRST_SHAPES]:
        inputs = padded_tokens(batch, length)
        checked_ms(fast, inputs, model(**inputs))
    builds = backend.report().builds
    print(f"\n{FIRST_SHAPES} shapes took {builds} builds")

    print(f"\n{'new shape':>9}{'first call ms':>15}{'eager ms':>10}{'speed':>8}")
    speeds = []
    for batch, length in shapes[FIRST_SHAPES:]:
        inputs = padded_tokens(batch, length)
        eager_ms = turn_ms(partial(model, **inputs), "cpu")
        ms = checked_ms(fast, inputs, model(**inputs))
        speeds.append(eager_ms / ms)
        print(f"{batch:>3} x {length:<3}{ms:>15.1f}{eager_ms:>10.1f}{speeds[-1]:>7.2f}x")
    print(f"\n{NEW_SHAPES} new shapes took {backend.report().builds - builds} more builds")
    print(f"Speed over eager: worst {min(speeds):.2f}x, median {statistics.median(speeds):.2f}x")


if __name__ == "__main__":
    main()
