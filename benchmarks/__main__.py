"""Times workloads on transroad and its peers, and checks every result against eager's.

A speed is the row's time over ours: above 1x, transroad is faster.
"""

import argparse
import logging
import sys
import warnings

import torch

from benchmarks import machine
from benchmarks.compare import compare, table
from benchmarks.contenders import OURS, PEERS
from benchmarks.workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads", nargs="+", choices=WORKLOADS, metavar="WORKLOAD", help=", ".join(WORKLOADS)
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cuda: bf16 and larger batches"
    )
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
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
    wrong = []
    for workload in arguments.workloads:
        print(f"\n{workload}{', random weights' if arguments.random_weights else ''}", flush=True)
        model, inputs = WORKLOADS[workload].load(arguments.device, arguments.random_weights)
        results = compare(
            model,
            inputs,
            arguments.peers,
            arguments.rounds,
            arguments.device,
            WORKLOADS[workload].trains,
        )
        print(table(results), flush=True)
        wrong += [f"{name} on {workload}" for name in OURS if not results[name].right]
    if wrong:
        sys.exit(f"Wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
