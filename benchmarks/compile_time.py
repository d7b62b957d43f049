"""How long a first call takes beyond capture, each in a new process, beside Inductor's."""

import argparse
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from tempfile import TemporaryDirectory
from unittest import mock

import torch

import transroad
from benchmarks.workloads import WORKLOADS, Inputs
from transroad.frontends.torch.tracing import calling

ROUTES = ("inductor", "transroad", "session")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def under_compile(model: torch.nn.Module, inputs: Inputs, backend: str) -> float:
    """Less the time of a backend that only captures."""
    for each in ("aot_eager", backend):  # takes what a compiler spends once in a process
        torch.compile(torch.nn.Linear(4, 4), backend=each)(torch.ones(2, 4))

    def extra(backend: str) -> float:
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend)
        return seconds(lambda: compiled(**inputs)) - seconds(lambda: compiled(**inputs))

    extra("eager")
    capture = extra("aot_eager")
    return extra(backend) - capture


def in_session(model: torch.nn.Module, inputs: Inputs) -> float:
    """All from the functional graph on, the packing of the weights included."""
    starts, stock = [], calling.import_graph
    graph = transroad.Session().add_graph(model)

    def clocked(*arguments: object, **keywords: object) -> object:
        starts.append(time.perf_counter())
        return stock(*arguments, **keywords)

    with mock.patch.object(calling, "import_graph", clocked):
        graph(**inputs)
    return time.perf_counter() - starts[0] - seconds(lambda: graph(**inputs))


@torch.no_grad()
def measure(name: str, route: str, layers: int | None) -> str:
    workload = WORKLOADS[name]
    if layers:
        config = {**workload.model.config, "num_hidden_layers": layers}
        workload = replace(workload, model=replace(workload.model, config=config))
    model, inputs = workload.load("cpu", random_weights=True)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    taken = in_session(model, inputs) if route == "session" else under_compile(model, inputs, route)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return f"{taken:.2f} s, and {grown / 1024:.0f} MiB with capture"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile_time", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["minilm-8", "resnet-1"])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--layers", type=int, help="of a transformer")
    parser.add_argument("--here", action="store_true", help="measure once, in this process")
    arguments = parser.parse_args()
    if arguments.here:
        print(measure(arguments.workloads[0], arguments.routes[0], arguments.layers))
        return
    command = [sys.executable, "-m", __spec__.name, "--here", f"--layers={arguments.layers or 0}"]
    for workload in arguments.workloads:
        for route in arguments.routes:
            with TemporaryDirectory() as folder:
                caches = dict.fromkeys(("TRANSROAD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), folder)
                for state in ("cold", "warm")[: 1 + (route != "inductor")]:
                    print(f"{workload}, {route}, {state}: ", end="", flush=True)
                    each = [*command, workload, "--routes", route]
                    subprocess.run(each, env=os.environ | caches, check=True)


if __name__ == "__main__":
    main()
