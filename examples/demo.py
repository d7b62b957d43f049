"""Compiles MiniLM with transroad and compares it with eager PyTorch: `python -m examples.demo`."""

import sys
import time
from functools import partial

import torch

from benchmarks import machine
from benchmarks.accuracy import max_error
from benchmarks.timing import median_ms
from benchmarks.workloads import WORKLOADS

TOLERANCE = 1e-4


@torch.no_grad()
def main() -> None:
    print(machine.describe("cpu"))
    workload = WORKLOADS["minilm-8"]
    model, inputs = workload.load("cpu")
    print(f"\n{workload.model.name}, 8 x 128 tokens", flush=True)

    # With `strict`, every operator runs on a generated kernel: none falls back to PyTorch.
    fast = torch.compile(model, backend="transroad", options={"strict": True})
    start = time.perf_counter()
    outputs = fast(**inputs)
    print(f"  first call  {time.perf_counter() - start:.1f} s, with compilation")

    error = max_error(outputs, model(**inputs))
    print(f"  error       {error:.1e} against eager", flush=True)
    if error > TOLERANCE:
        sys.exit(f"The error exceeds {TOLERANCE:.0e}")

    runs = {"eager": partial(model, **inputs), "transroad": partial(fast, **inputs)}
    times = median_ms(runs, rounds=7, device="cpu")
    for name, ms in times.items():
        print(f"  {name:<12}{ms:.1f} ms")
    print(f"  speed-up    {times['eager'] / times['transroad']:.2f}x")


if __name__ == "__main__":
    main()
