"""How long a first call takes beyond capture, each in a new process, beside Inductor's."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from tempfile import TemporaryDirectory

import torch

import transroad
from benchmarks.workloads import WORKLOADS
from transroad.frontends.torch import calling


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.no_grad()
def first_call(workload: str, route: str) -> float:
    """Less a later call. A small model first takes what each compiler spends only once."""
    model, inputs = WORKLOADS[workload].load("cpu", random_weights=True)
    if route == "session":
        return in_session(model, inputs)
    for backend in ("aot_eager", route):
        torch.compile(torch.nn.Linear(4, 4), backend=backend)(torch.ones(2, 4))

    def extra(backend: str) -> float:
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend)
        return seconds(lambda: compiled(**inputs)) - seconds(lambda: compiled(**inputs))

    extra("eager")
    return extra(route) - extra("aot_eager")


def in_session(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> float:
    """All from the functional graph on."""
    starts, stock = [], calling.import_graph
    calling.import_graph = lambda *x, **y: starts.append(time.perf_counter()) or stock(*x, **y)
    graph = transroad.Session().add_graph(model)
    graph(**inputs)
    return time.perf_counter() - starts[0] - seconds(lambda: graph(**inputs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["minilm-8", "resnet-1"])
    parser.add_argument("--routes", nargs="+", default=["inductor", "transroad", "session"])
    parser.add_argument("--only", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        print(first_call(arguments.workloads[0], arguments.only))
        return
    for workload in arguments.workloads:
        for route in arguments.routes:
            with TemporaryDirectory() as folder:
                caches = dict.fromkeys(("TRANSROAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), folder)
                command = [sys.executable, "-m", __spec__.name, workload, "--only", route]
                for state in ("cold", "warm")[: 1 + (route != "inductor")]:
                    output = subprocess.check_output(command, env=os.environ | caches)
                    print(
                        f"{workload}, {route}, {state}: {float(output.split()[-1]):.2f} s",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
