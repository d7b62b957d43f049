"""What `transroad-run` does with its options."""

import os
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.arg_spec import parse_spec
from xdsl.utils.exceptions import ArgSpecParseError

from transroad.dialects.text import parse
from transroad.frontends.ir import read_module
from transroad.runtime.profiling import profile
from transroad.runtime.variables.variable import describe
from transroad.support import limits
from transroad.support.errors import Error, unknown
from transroad.support.utils.files import read_stream
from transroad.tools import result_files
from transroad.tools.arguments import files_read
from transroad.tools.checking import agree, outcome_of
from transroad.tools.destinations import check_destinations
from transroad.tools.opening import Opened, open_file
from transroad.tools.tensor_files import inputs_for
from transroad.tools.weight_files import fill_the_rest, give_weights, read_weights, tell

BENCH_SECONDS = 1.0


def run(options: Namespace) -> bool:
    """Whether the results are right, as far as that was checked. Only then are they written."""
    written = [path for path in (options.output, options.profile, options.report) if path]
    is_piped = str(options.model) == "-"
    path = Path("/dev/stdin") if is_piped else options.model
    check_destinations(written, files_read(path, options))
    if options.output:
        result_files.format_of(options.output)
    source = _read_stdin() if is_piped else _read(path)
    if isinstance(source, ModuleOp) and options.graph not in (None, path.stem):
        raise unknown("graph", options.graph, [path.stem])
    weights = read_weights(options.weights) if options.weights else None

    def opened(**engine: Any) -> tuple[Opened, str | None]:
        name = path.stem if isinstance(source, ModuleOp) else options.graph
        model = open_file(source, name, options.device, **engine)
        if model.session.device.type == "meta":
            raise Error("the device 'meta' holds no values", hint='try "cpu"')
        if weights is not None:
            give_weights(model, weights, options.weights)
        return model, fill_the_rest(model, seeds=options.check)  # zeros would agree too easily

    model, note = opened(**_engine(options.engine), passes=options.passes)
    tell(note)
    inputs = inputs_for(options, model.expected)
    outcome = outcome_of(model, inputs)
    if options.output:
        result_files.check_fit(options.output, outcome.results)
    for name, tensor in outcome.results.items():
        print(f"{name}: {describe(tensor.dtype, tensor.shape)}  {_preview(tensor)}")
    agrees = not options.check or agree(outcome, outcome_of(opened(engine="reference")[0], inputs))
    if options.bench:
        _bench(model, inputs)
    if options.profile or options.report:
        with profile() as recording:
            outcome_of(model, inputs)
        if options.profile:
            recording.save(options.profile)
        if options.report:
            model.graph.explain().to_html(options.report, recording)
    if agrees and options.output:
        result_files.write(options.output, outcome.results)
    return agrees


def _read_stdin() -> ModuleOp:
    text = read_stream(sys.stdin.buffer, limits.TEXT_BYTES, "stdin")
    return parse(text, "stdin", keeps_names=True)


def _read(path: Path) -> Path | ModuleOp:
    is_text = path.suffix.lower() in (".mlir", ".txt", ".ir")
    is_pipe = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return read_module(path) if is_text or is_pipe else path


def _engine(text: str | None) -> dict[str, Any]:
    """From `name{option=1}`."""
    if text is None or "{" not in text:
        return {"engine": text}
    try:
        spec = parse_spec(text).normalize_parameter_names()
    except ArgSpecParseError:
        hint = "write it as in name{option=1 other=2}"
        raise Error(f"cannot read --engine {text}", hint=hint) from None
    own = {name: x[0] if len(x) == 1 else x for name, x in spec.parameters.items()}
    return {"engine": spec.name, "engine_options": own}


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
