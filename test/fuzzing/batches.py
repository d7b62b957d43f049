"""Runs many checks, in batches. Each has a process of its own, since a stray access ends it."""

import argparse
import faulthandler
import gc
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch

from fuzzing import checks
from transroad.codegen.native import workers
from transroad.runtime.devices import native

COUNTS = {
    "passes": 2_000,
    "native": 20_000,
    "triton": 1_000,
    "pytorch": 2_000,
    "ir": 30_000,
    "layouts": 5_000,
    "saved": 10_000,
    "onnx": 10_000,
    "modules": 2_000,
    "actions": 2_000,
    "interrupts": 200,
    "numerics": 2_000,
    "regions": 5_000,
    "encodings": 1_000,
}
BATCH, LONGEST_SECONDS = 250, 300
PROCESSES = multiprocessing.get_context("forkserver")


def batch(kind, count, seed, current):
    def remember(*case):
        current.value = f"({', '.join(map(repr, case))})".encode()
        faulthandler.dump_traceback_later(LONGEST_SECONDS, exit=True)

    faulthandler.enable()
    warnings.simplefilter("ignore")
    native._FIRST_PROCESS = os.getpid()  # the server that forked this one has started no threads
    workers.WORTH_A_PROCESS = sys.maxsize  # the batches fill the cores already
    torch.set_num_threads(1 + seed % 3)
    gc.freeze()  # each full collection would otherwise walk all that torch has imported
    if counts := checks.run(kind, count, seed, remember):
        listed = ", ".join(f"{number} {name}" for name, number in counts.most_common())
        print(f"{kind}, batch {seed}: {listed}", flush=True)


def passed(kind, count, seed):
    current = PROCESSES.Array("c", 400)
    process = PROCESSES.Process(target=batch, args=(kind, count, seed, current))
    process.start()
    process.join()
    if process.exitcode:
        case = f"CHECKS[{kind!r}]{current.value.decode()}"
        print(f"FAILED with status {process.exitcode}: {case}", flush=True)
    return 0 if process.exitcode else count


def main():
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("kinds", nargs="*", default=COUNTS, help=", ".join(COUNTS))
    parser.add_argument("--count", type=int, help="of each kind")
    parser.add_argument("--seed", type=int, default=0, help="of the first batch")
    parser.add_argument("--jobs", type=int, default=2)
    arguments, is_clean = parser.parse_args(), True
    if not set(arguments.kinds) <= set(COUNTS):
        parser.error(f"choose from {', '.join(COUNTS)}")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # batches share the cores
    PROCESSES.set_forkserver_preload(["fuzzing.checks", "torch._dynamo"])
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for kind in arguments.kinds:
            total = arguments.count or COUNTS[kind]
            counts = [min(BATCH, total - start) for start in range(0, total, BATCH)]
            seeds = range(arguments.seed, arguments.seed + len(counts))
            good = sum(pool.map(passed, [kind] * len(counts), counts, seeds))
            print(f"{kind}: {good:,} of {total:,} are in batches that passed", flush=True)
            is_clean &= good == total
    return not is_clean
