"""Times workloads on transroad and its peers, and checks every result against eager's.

A speed is the row's time over ours: above 1x, transroad is faster.
"""

import argparse
import logging
import random
import sys
import warnings
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.architectures import ARCHITECTURES
from benchmarks.compare import compare, roofline, table
from benchmarks.contenders import OURS, PEERS, VARIANTS
from benchmarks.sharing import SharedMachine
from benchmarks.tiny import TINY
from benchmarks.workloads import WORKLOADS

ALL = WORKLOADS | ARCHITECTURES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(ALL))
    parser.add_argument("--draw", type=int, metavar="SEED", help="add three random architectures")
    parser.add_argument("--also", nargs="+", choices=VARIANTS, default=[], help="other Sessions")
    parser.add_argument(
        "--roofline", nargs="+", choices=OURS | VARIANTS, default=[], help="profile these"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cuda: bf16 and larger batches"
    )
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument(
        "--lock", type=Path, metavar="FILE", help="runs that share it build together and time alone"
    )
    parser.add_argument(
        "--simulate", action="store_true", help="tiny models in bf16, on the simulated device"
    )
    arguments = parser.parse_args()
    if arguments.draw is not None:
        arguments.workloads += random.Random(arguments.draw).sample(sorted(ARCHITECTURES), 3)
    known = TINY if arguments.simulate else ALL
    if not arguments.workloads or not set(arguments.workloads) <= set(known):
        parser.error(f"choose workloads from {', '.join(known)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"--device cuda: torch {torch.__version__} sees no GPU")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # The ONNX exporter's remarks on torchvision and on torch's own internals bury the tables.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", message=".*LeafSpec", category=FutureWarning)
    print(machine.describe(arguments.device))
    known, options = (TINY, {"engine": "triton"}) if arguments.simulate else (ALL, {})
    dtype = torch.bfloat16 if arguments.device == "cuda" or arguments.simulate else torch.float32
    shared, wrong = SharedMachine(arguments.lock), []
    for workload in arguments.workloads:
        print(f"\n{workload}{', random weights' if arguments.random_weights else ''}", flush=True)
        shared.start_building()
        model, inputs = known[workload].load(arguments.device, arguments.random_weights, dtype)
        results = compare(
            model,
            inputs,
            arguments.peers,
            arguments.rounds,
            arguments.device,
            known[workload].trains,
            arguments.also,
            shared.start_timing,
            **options,
        )
        print(table(results), flush=True)
        for name in (name for name in arguments.roofline if name in results):
            print(f"\n{name}, ten calls\n{roofline(results[name].run)}", flush=True)
        ours = (name for name in results if name not in PEERS)
        wrong += [f"{name} on {workload}" for name in ours if not results[name].right]
    if wrong:
        sys.exit(f"Wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
