"""Runs PyTorch's OpInfo samples, each operator in a process of its own. See `make opinfo`."""

import argparse
import gc
import json
import multiprocessing
import os
import random
import sys
from collections import Counter
from pathlib import Path

import torch

from helpers.opinfo import Verdict, judge, operators


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="operators to run again (default: all that remain)"
    )
    parser.add_argument("--samples", type=int, default=2, help="of each operator (default: 2)")
    parser.add_argument("--all", dest="samples", action="store_const", const=None, help="samples")
    parser.add_argument("--operators", type=int, help="how many to try (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="chooses samples and operators")
    parser.add_argument("--engine", default="native")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--gradients", action="store_true", help="compare those too")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one operator")
    parser.add_argument("--folder", type=Path, default=Path("build/opinfo"), help="for the logs")
    parser.add_argument("--restart", action="store_true", help="forget the earlier verdicts")
    return parser.parse_args()


def isolated(function, timeout):
    """What `function` returns in a child process, or the verdict on that process's end."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        if receiver.poll(timeout):
            return receiver.recv()
        return Verdict.CRASHED, f"no answer in {timeout:g} s"
    except EOFError:
        child.join()
        return Verdict.CRASHED, f"the process ended with status {child.exitcode}"
    finally:
        child.kill()
        child.join()


def read_log(path):
    """The last verdict on each operator. A run that was killed may have left half a line."""
    lines = path.read_text().splitlines() if path.exists() else []
    rows = (json.loads(line) for line in lines if line.endswith('"]'))
    return {name: (Verdict[verdict], reason) for name, verdict, reason in rows}


def main():
    options = parse_arguments()
    os.environ["TRANSROAD_CACHE_MB"] = "0"
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    dtype = getattr(torch, options.dtype)
    known = operators(dtype)
    if unknown := sorted({*options.names} - known.keys()):
        sys.exit(
            f"no OpInfo for {', '.join(unknown)} in {options.dtype}; try nn.functional.relu, say"
        )
    run = f"{options.engine}-{options.dtype}-{options.samples or 'all'}-{options.seed}"
    path = options.folder / f"{run}{'-gradients' * options.gradients}.jsonl"
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.restart:
        path.unlink(missing_ok=True)
    judge(known["mul"], options.engine, 1, dtype=dtype)  # The children inherit what this loads.
    gc.freeze()
    verdicts = read_log(path)
    chosen = list(known)
    if options.operators is not None:
        chosen = random.Random(options.seed).sample(chosen, min(options.operators, len(chosen)))
    for name in options.names or [name for name in chosen if name not in verdicts]:
        verdict, reason = verdicts[name] = isolated(
            lambda op=known[name]: judge(
                op, options.engine, options.samples, options.seed, dtype, options.gradients
            ),
            options.timeout,
        )
        with path.open("a") as log:
            print(f"\n{json.dumps([name, verdict.name, reason])}", end="", file=log)
        print(f"{verdict.name:10} {name} {reason}", flush=True)
    failures = {name: found for name, found in verdicts.items() if found[0] >= Verdict.CRASHED}
    counts = Counter(verdict for verdict, _ in verdicts.values())
    print(
        f"\n{path}:", ", ".join(f"{x.name.lower()} {counts[x]}".replace("_", " ") for x in Verdict)
    )
    for name, (verdict, reason) in failures.items():
        print(f"{verdict.name:10} {name} {reason}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
