"""What `transroad-run` does with its options."""

import math
import os
import statistics
import time
from argparse import Namespace
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

import torch
from torch import Tensor

from transroad.runtime.profiling import profile
from transroad.runtime.variable import describe
from transroad.support.errors import Error, InputError
from transroad.tools import tensor_files
from transroad.tools.opening import Opened, open_file

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""Of an output's greatest magnitude, or of 1 if that is more."""
BENCH_SECONDS = 1.0


def run(options: Namespace) -> bool:
    """Whether the results are right, as far as that was checked. Only then are they written."""
    _check_destinations(options)
    model = _open(options, options.engine)
    if model.session.device.type == "meta":
        raise Error("the device 'meta' holds no values", hint='try "cpu"')
    if options.input:
        inputs = tensor_files.read_inputs(options.input, model.expected)
    else:
        inputs = tensor_files.seeded_inputs(options.shape, model.expected)
    outputs = _call(model, inputs)
    for name, tensor in outputs.items():
        print(f"{name}: {describe(tensor.dtype, tensor.shape)}  {_preview(tensor)}")
    agrees = not options.check or _agree(outputs, _call(_open(options, "reference"), inputs))
    if options.bench:
        _bench(model, inputs)
    if options.profile or options.report:
        with profile() as recording:
            _call(model, inputs)
        if options.profile:
            recording.save(options.profile)
        if options.report:
            model.graph.explain().to_html(options.report, recording)
    if agrees and options.output:
        tensor_files.write_outputs(options.output, outputs)
    return agrees


def _check_destinations(options: Namespace) -> None:
    paths = [path for path in (options.output, options.profile, options.report) if path]
    for path in paths:
        if _is_same_file(path, options.model):
            raise Error(f"{path} is the model itself", hint="write to another file")
    for path, other in combinations(paths, 2):
        if _is_same_file(path, other):
            raise Error(f"{path} would be written twice", hint="give each option a file of its own")


def _is_same_file(first: Path, second: Path) -> bool:
    """A device, such as /dev/null, is no file."""
    try:
        return first.samefile(second) and first.is_file()
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def _open(options: Namespace, engine: str | None) -> Opened:
    model = open_file(options.model, options.graph, options.device, engine=engine)
    if options.check and options.model.suffix.lower() == ".mlir":  # zeros would agree too easily
        tensor_files.seed_variables(model.session.variables.values())
    return model


def _call(model: Opened, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """On copies, since a graph may write to its inputs."""
    torch.manual_seed(0)
    try:
        return model.run(
            {name: x.to(model.session.device, copy=True) for name, x in inputs.items()}
        )
    except InputError as error:
        if str(model.expected) in (error.hint or ""):
            raise
        raise InputError(error.message, hint=f"the model expects {model.expected}") from None


def _preview(tensor: Tensor) -> str:
    first = [f"{x:.5g}" if isinstance(x, float) else str(x) for x in tensor.flatten()[:4].tolist()]
    return " ".join(first + ["..."] * (tensor.numel() > 4))


def _agree(outputs: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> bool:
    agrees = True
    for name, expected in reference.items():
        ours, theirs = outputs[name].double(), expected.double()
        is_same = (outputs[name] == expected) | (ours.isnan() & theirs.isnan())
        errors = (ours - theirs).abs().nan_to_num(math.inf, math.inf)[~is_same]
        scale = max(theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0, 1)
        error = errors.max().item() if errors.numel() else 0.0
        limit = TOLERANCES.get(expected.dtype, 0) * scale
        is_right = bool(is_same.all()) or 0 < error <= limit
        print(
            f"check {name}: {'ok' if is_right else 'DIFFERS'}, error {error:.2g}, limit {limit:.2g}"
        )
        agrees &= is_right
    return agrees


def _bench(model: Opened, inputs: Mapping[str, Tensor]) -> None:
    placed = {name: x.to(model.session.device, copy=True) for name, x in inputs.items()}
    synchronize = torch.get_device_module(model.session.device).synchronize
    times: list[float] = []
    while sum(times) < BENCH_SECONDS or len(times) < 3:
        start = time.perf_counter()
        model.run(placed)
        synchronize()
        times.append(time.perf_counter() - start)
    median, best = statistics.median(times) * 1e3, min(times) * 1e3
    print(f"bench: median {median:.3f} ms, best {best:.3f} ms, {len(times)} calls")
