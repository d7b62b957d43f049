"""What `transroad-run` does with its options."""

import os
import statistics
import time
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from transroad.runtime.profiling import profile
from transroad.runtime.variables.variable import describe
from transroad.support.errors import Error, InputError
from transroad.tools import result_files, tensor_files
from transroad.tools.checking import Outcome, agree, same_elements
from transroad.tools.destinations import check_destinations
from transroad.tools.opening import Opened, open_file

BENCH_SECONDS = 1.0


def run(options: Namespace) -> bool:
    """Whether the results are right, as far as that was checked. Only then are they written."""
    written = [path for path in (options.output, options.profile, options.report) if path]
    check_destinations(written, _files_read(options))
    if options.output:
        result_files.format_of(options.output)
    model = _open(options, options.engine)
    if model.session.device.type == "meta":
        raise Error("the device 'meta' holds no values", hint='try "cpu"')
    if options.input:
        inputs = tensor_files.read_inputs(options.input, model.expected)
    else:
        inputs = tensor_files.seeded_inputs(options.shape, model.expected)
    outcome = _call(model, inputs)
    if options.output:
        result_files.check_fit(options.output, outcome.results)
    for name, tensor in outcome.results.items():
        print(f"{name}: {describe(tensor.dtype, tensor.shape)}  {_preview(tensor)}")
    agrees = not options.check or agree(outcome, _call(_open(options, "reference"), inputs))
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
        result_files.write(options.output, outcome.results)
    return agrees


def _files_read(options: Namespace) -> Iterator[tuple[Path, str]]:
    yield options.model, "the model itself"
    for option in options.input:
        yield from ((path, "an input") for path in tensor_files.files_named(option))
    if options.model.suffix.lower() == ".onnx" and os.path.isfile(options.model):
        from transroad.tools.external_data import data_files  # other models need no onnx

        yield from ((path, "the model's external data") for path in data_files(options.model))


def _open(options: Namespace, engine: str | None) -> Opened:
    model = open_file(options.model, options.graph, options.device, engine=engine)
    if options.check and options.model.suffix.lower() == ".mlir":  # zeros would agree too easily
        tensor_files.seed_variables(model.session.variables.values())
    return model


def _call(model: Opened, inputs: Mapping[str, Tensor]) -> Outcome:
    """On copies, since a graph may write to its inputs."""
    device, variables = model.session.device, model.session.variables
    copies = {name: x.to(device, copy=True) for name, x in inputs.items()}
    versions = {name: x.version for name, x in variables.items()}
    torch.manual_seed(0)
    try:
        results = model.run(copies)
    except InputError as error:
        if str(model.expected) in (error.hint or ""):
            raise
        raise InputError(error.message, hint=f"the model expects {model.expected}") from None
    changed = {name for name, x in copies.items() if not same_elements(x.cpu(), inputs[name]).all()}
    assigned = {name for name, x in variables.items() if x.version != versions.get(name)}
    return Outcome(results, copies, variables, changed, assigned)


def _preview(tensor: Tensor) -> str:
    first = [f"{x:.5g}" if isinstance(x, float) else str(x) for x in tensor.flatten()[:4].tolist()]
    return " ".join([*first, "..."] if tensor.numel() > 4 else first)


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
