"""What it buys to keep weights packed and alive.

Times a call with and without `variable_fusion`, and then the whole way from a new state dict to a
right answer, beside the peers that have to freeze their weights to be fast.
"""

import argparse
import logging
import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch

import transroad
from benchmarks import machine
from benchmarks.accuracy import max_error, tolerance
from benchmarks.contenders import frozen_inductor, in_session, onnx_runtime
from benchmarks.timing import call_ms, median_ms
from benchmarks.workloads import WORKLOADS, Inputs

State = dict[str, torch.Tensor]


def perturbed(state: State) -> State:
    return {
        name: value * (1 + 0.05 * torch.randn_like(value)) if value.is_floating_point() else value
        for name, value in state.items()
    }


def swappers(model: torch.nn.Module, inputs: Inputs) -> dict[str, Callable[[State], object]]:
    """For each contender, a function from new weights to its answer."""
    session = transroad.Session()
    graph = session.add_graph(model, example=((), inputs))

    def ours(state: State) -> object:
        session.load_state_dict(state)
        return graph(**inputs)

    def rebuilt(build: Callable[..., Callable[[], object]], state: State) -> object:
        model.load_state_dict(state)
        torch.compiler.reset()  # a frozen graph would go on with the old weights
        return build(model, inputs, "cpu")()

    return {
        "session": ours,
        "frozen": partial(rebuilt, frozen_inductor),
        "onnxruntime": partial(rebuilt, onnx_runtime),
    }


def swap_ms(model: torch.nn.Module, inputs: Inputs, rounds: int) -> dict[str, float]:
    """Medians, after a round that fills every compiler's cache. Exits on a wrong answer."""
    contenders, first = swappers(model, inputs), perturbed(model.state_dict())
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        state = perturbed(first)
        model.load_state_dict(state)
        expected = model(**inputs)
        for name, swap in contenders.items():
            answers: list[object] = []
            times[name].append(call_ms(lambda: answers.append(swap(state)), "cpu"))  # noqa: B023
            if (error := max_error(answers[0], expected)) > tolerance(expected):
                sys.exit(f"{name} is wrong after a swap: error {error:.1e}")
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}


def show(title: str, times: dict[str, float]) -> None:
    print(f"\n{title}")
    for name, ms in times.items():
        print(f"  {name:<24}{ms:>10.2f} ms{ms / times['session']:>9.2f}x", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights", description=__doc__)
    parser.add_argument(
        "workload",
        nargs="?",
        choices=[x for x in WORKLOADS if not WORKLOADS[x].trains],
        default="minilm-1",
    )
    parser.add_argument("--swaps", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    print(machine.describe("cpu"))
    model, inputs = WORKLOADS[arguments.workload].load("cpu", arguments.random_weights)

    calls = {
        "session": in_session(model, inputs, "cpu"),
        "no variable_fusion": in_session(model, inputs, "cpu", variable_fusion=False),
    }
    show(f"{arguments.workload}: one call", median_ms(calls, 15, "cpu"))

    session, state = transroad.Session(), perturbed(model.state_dict())
    session.add_graph(model, example=((), inputs))
    loaders = {"session": session, "the module's own": model}
    loads = {name: partial(owner.load_state_dict, state) for name, owner in loaders.items()}
    show("load_state_dict", median_ms(loads, 7, "cpu"))
    show("From new weights to a right answer", swap_ms(model, inputs, max(arguments.swaps, 1)))


if __name__ == "__main__":
    main()
