"""The `torch.compile` backend. Weights are inputs like any other, so nothing can go stale."""

import inspect
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.fx import GraphModule

from transroad.engine.base import Engine
from transroad.engine.compilation import Compilation
from transroad.engine.compiling import CompilingEngine
from transroad.engine.dump import Dumper
from transroad.engine.options import Options
from transroad.engine.registry import find_engine, open_engine
from transroad.frontends.torch.capture.aliasing import Writes, checked
from transroad.frontends.torch.capture.aot import capture, graph_name
from transroad.frontends.torch.importing.importer import Imported
from transroad.frontends.torch.importing.variants import compile_variants
from transroad.frontends.torch.internals import (
    BackendCompilerFailed,
    may_have_tangents,
    unlimited_recompiles,
    unset_fake_temporarily,
)
from transroad.report import Report
from transroad.support.errors import CaptureFault, Error
from transroad.support.utils.collector import collector_paused
from transroad.support.utils.progress import progress
from transroad.support.utils.slow_path import SlowPath
from transroad.transforms.variables.fence_writes import mark_checks_as_repeats


class Backend:
    """`torch.compile(model, backend=Backend(**options))`, for those who want the report."""

    def __init__(self, **options: Any):
        self.options = Options.of(options)
        if self.options.needs_variables:
            raise Error(
                f"torch.compile cannot take precision={self.options.precision!r}, since it may "
                "keep no copy of a weight between calls",
                hint="use transroad.Session(precision=...), or quantize the model with torchao",
            )
        if self.options.engine is not None:
            find_engine(self.options.engine)
        self._engines: dict[torch.device, Engine] = {}
        self._report = Report()

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        name, writes = graph_name(), Writes()
        if may_have_tangents():  # Dynamo guards on this
            cause = "forward-mode differentiation is on, and a kernel would drop the tangents"
            return _eager(name, CaptureFault(cause, hint="use backward where you can"), gm.forward)

        def compile(graph: GraphModule, _: Sequence[Any], is_backward: bool) -> Callable[..., Any]:
            nonlocal writes
            if is_backward:
                return self._compile(f"{name}_backward", graph, strict=False, is_backward=True)
            writes = Writes.of(graph)
            return self._compile(name, graph, self.options.strict)

        try:
            compiled = capture(gm, example_inputs, compile)
        except CaptureFault as fault:
            return _eager(name, fault, gm.forward)
        return checked(name, writes, example_inputs, compiled, gm.forward)

    def report(self) -> Report:
        """A report of all that it has built so far."""
        return self._report

    def _compile(
        self, name: str, gm: GraphModule, strict: bool, is_backward: bool = False
    ) -> Callable[..., Any]:
        numbers = count()

        def build(imported: Imported) -> Callable[..., Any]:
            number = next(numbers)
            return self._build(f"{name}_variant{number}" if number else name, imported, is_backward)

        return compile_variants(name, gm, strict, build)

    @collector_paused()
    def _build(self, name: str, imported: Imported, is_backward: bool) -> Callable[..., Any]:
        if imported.device not in self._engines:
            self._engines[imported.device] = open_engine(imported.device, self.options)
        engine = self._engines[imported.device]
        engine.add_graph(name)
        if is_backward and isinstance(engine, CompilingEngine) and engine.device.is_asynchronous:
            mark_checks_as_repeats(imported.module)  # its indices are the forward pass's
        dumper = self.options.dumper(name)
        with progress(f"building {name}"), unset_fake_temporarily():  # the tuner runs kernels
            build = Compilation(engine, imported.module, dumper).build({})
        self._report += Report.of_build(build.generated, imported.fallbacks)
        if self.options.strict and imported.fallbacks:  # only a backward pass gets this far
            operators = ", ".join(sorted({x.operator for x in imported.fallbacks}))
            warnings.warn(f"PyTorch runs {operators} in {name}", RuntimeWarning, stacklevel=2)
        run = imported.link(build.functions)
        weakref.finalize(run, engine.remove_graph, name).atexit = False
        return run if dumper is None else partial(_dumping, dumper, run)


def _eager(name: str, fault: CaptureFault, forward: Callable[..., Any]) -> Callable[..., Any]:
    slow_path, cause, hint = SlowPath(), fault.message, str(fault.hint)

    def run(*inputs: Any) -> Any:
        slow_path.calls += 1
        slow_path.taken(f"PyTorch runs the graph {name!r}", cause, hint)
        return forward(*inputs)

    return run


def _dumping(dumper: Dumper, run: Callable[..., Any], *inputs: Any) -> Any:
    dumper.begin_step()
    return run(*inputs)


def compile_graph(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `backend="transroad"` names. A `mode` is Inductor's, and changes nothing here."""
    return Backend(**options or {})(gm, example_inputs)


def explain(
    model: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """Compiles `model` as `torch.compile` would, calls it once, and tells what was built."""
    backend = Backend(**options)
    # Dynamo counts each new backend as a recompilation, and after a few it stops compiling. So
    # lift its limits here and, where it can, keep this count apart from the caller's own.
    settings: dict[str, Any] = {"backend": backend, "dynamic": False}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        settings["isolate_recompiles"] = True
    try:
        with unlimited_recompiles():
            torch.compile(model, **settings)(*args, **kwargs or {})
    except BackendCompilerFailed as failure:
        if isinstance(failure.inner_exception, Error):
            raise failure.inner_exception from None
        raise
    return backend.report()
