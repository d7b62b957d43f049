"""The `torch.compile` backend. Weights are inputs like any other, so nothing can go stale."""

import inspect
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from transroad.engine.base import Engine
from transroad.engine.dump import Dumper
from transroad.engine.options import Options
from transroad.engine.plan import Plan
from transroad.engine.registry import find_engine, open_engine
from transroad.frontends.torch.capture import capture, graph_name
from transroad.frontends.torch.importer import import_graph
from transroad.report import Report
from transroad.support.errors import Error


class Backend:
    """`torch.compile(model, backend=Backend(**options))`, for those who want the report."""

    def __init__(self, **options: Any):
        self.options = Options.of(options)
        if self.options.engine is not None:
            find_engine(self.options.engine)
        self._engines: dict[torch.device, Engine] = {}
        self._report = Report()

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return capture(gm, example_inputs, self._compile)

    def report(self) -> Report:
        """All that has been built so far."""
        return self._report

    def _compile(self, gm: GraphModule, _: Sequence[Any], is_backward: bool) -> Callable[..., Any]:
        imported = import_graph(gm, strict=self.options.strict and not is_backward)
        if imported.device not in self._engines:
            self._engines[imported.device] = open_engine(imported.device, self.options)
        engine = self._engines[imported.device]
        name = f"{graph_name()}{'_backward' if is_backward else ''}"
        engine.add_graph(name)
        dumper = self.options.dumper(name)
        build = Plan(engine, imported.module, dumper).build({})
        self._report += Report.of(build.modules, imported.fallbacks)
        run = imported.link(build.functions)
        weakref.finalize(run, engine.remove_graph, name).atexit = False
        return run if dumper is None else partial(_dumping, dumper, run)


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
    limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
    try:
        with torch._dynamo.config.patch(limits):
            torch.compile(model, **settings)(*args, **kwargs or {})
    except torch._dynamo.exc.BackendCompilerFailed as failure:
        if isinstance(failure.inner_exception, Error):
            raise failure.inner_exception from None
        raise
    return backend.report()
