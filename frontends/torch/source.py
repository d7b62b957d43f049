"""Chooses the trace of a module that holds for a call, and makes one if there is none.

The first shape of a call is traced as it is. A size that then varies becomes a symbol.
"""

import inspect
import warnings
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from transroad.dialects import ge
from transroad.dialects.text import show
from transroad.frontends.dispatcher import TRACES_KEPT, Dispatcher
from transroad.frontends.source import CallingConvention, Leaf, Rules, Source, Trace, small_subsets
from transroad.frontends.torch import arguments, internals, tf32
from transroad.frontends.torch.python.guard import Lifted
from transroad.frontends.torch.python.originals import Originals
from transroad.frontends.torch.python.state import PythonState
from transroad.frontends.torch.tracing.calling import Export
from transroad.frontends.torch.tracing.context import MoreInputs, TraceContext
from transroad.frontends.torch.tracing.guards import Axes, ModuleGuard, ModuleStatus, Shapes
from transroad.frontends.torch.tracing.modes import GraphModes, StepModes
from transroad.frontends.torch.tracing.standalone import as_standalone, narrow_ranges
from transroad.support.errors import Error, InputError
from transroad.support.index import evaluate
from transroad.support.utils.bounded_cache import BoundedCache
from transroad.support.utils.interrupts import Deferral
from transroad.support.utils.slow_path import SlowPathWarning

OTHER_VALUES = Enum | torch.dtype | torch.device | complex | bytes | range
"""Beside numbers, strings and None, the immutable values that a call is specialised on."""

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class _ShapeHistory:
    """Of the calls of one kind, which differ only in their tensors' sizes."""

    first: Shapes
    dynamic_axes: Axes
    has_warned: bool = False

    def axes_for(self, shapes: Shapes) -> Axes:
        """Those that are symbols already, and those on which `shapes` differ from the first."""
        axes = set(self.dynamic_axes)
        for position, (first, shape) in enumerate(zip(self.first, shapes, strict=True)):
            axes |= {(position, axis) for axis, size in enumerate(first) if size != shape[axis]}
        return axes


@dataclass
class _Recording:
    """What a trace was made from, which is needed again to save it."""

    export: Export
    call: Call
    """With meta tensors."""
    standalone: list[Trace] | None = None


class TracedSource(Source):
    _dynamic_shapes: Any = None
    _program_axes: Axes | None = None
    """The dynamic axes of the exported program that the module came from, if any."""
    _example: Any = None
    """A call to trace, if the graph is saved before it has had one."""

    def __init__(
        self,
        module: nn.Module,
        signature: inspect.Signature,
        modes: GraphModes | StepModes,
        place: torch.device,
    ):
        self.inputs = tuple(signature.parameters)
        self.outputs = ()
        self._module = module
        self._signature = signature
        self._place = place
        self._status = ModuleStatus(modes)
        self._dispatcher = Dispatcher()
        self._strided = BoundedCache[Hashable, Trace](TRACES_KEPT)
        """The traces that hold only for one call's exact sizes and strides."""
        self._histories = BoundedCache[Hashable, _ShapeHistory](TRACES_KEPT)
        self._spellings = BoundedCache[Hashable, tuple[Hashable, Sequence[int]]](TRACES_KEPT)
        self._recordings = WeakKeyDictionary[Trace, _Recording]()

    @abstractmethod
    def _originals(self) -> Originals: ...

    @abstractmethod
    def _export(self, tracing: TraceContext, axes: Axes, declared: Any) -> Export:
        """The sizes that are symbols are as `declared` for each tensor, or else on these `axes`."""

    def _follow(self) -> None:
        """Takes the changes to the user's module that are meant to reach the graph."""
        self._status.modes.follow()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Sequence[Tensor]]:
        self._follow()
        tensors: Sequence[Tensor] = (*args, *kwargs.values()) if kwargs else args
        if not all([isinstance(x, Tensor) for x in tensors]):  # noqa: C419
            values, tensors = self._flattened(args, kwargs)
        elif kwargs:
            values, order = self._spelling(len(args), tuple(kwargs))
            tensors = [tensors[position] for position in order]
        else:
            values = None
        key: tuple[object, ...] = values, *[(x.dtype, x.shape, x.device, x.layout) for x in tensors]
        if self._status.trained:
            key += tuple([x.requires_grad for x in tensors])
        trace = self._dispatcher.cached(key)
        if trace is None or trace.convention.rules.is_contiguous or not trace.guard.holds():
            trace = self._find_for_strides(key, tensors, (args, kwargs))
        if lifted := trace.convention.lifted:
            tensors = [*tensors, *lifted()]
        return trace, tensors

    def _flattened(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, Any]:
        """What a call is specialised on beside its tensors, and those."""
        leaves, structure = arguments.flatten(self._in_order(args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        return (str(structure), *map(_specialised, leaves)), tensors

    def _spelling(self, count: int, names: tuple[str, ...]) -> tuple[Hashable, Sequence[int]]:
        """As `_flattened`, for `count` tensors and then some by name. It gives their positions."""
        if (known := self._spellings.get((count, names))) is None:
            marks = [torch.empty(0, device="meta") for _ in range(count + len(names))]
            named = dict(zip(names, marks[count:], strict=True))
            values, tensors = self._flattened(tuple(marks[:count]), named)
            order = [[*map(id, marks)].index(id(x)) for x in tensors]
            known = self._spellings[count, names] = values, order
        return known

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """One spelling for each call. An exported program knows only the one it was traced with."""
        return _in_order(self._signature, self._program_axes is None, args, kwargs)

    def _find_for_strides(self, key: Hashable, tensors: Sequence[Tensor], call: Call) -> Trace:
        """Contiguous copies stand in for the inputs, unless the results depend on strides."""
        if all(x.layout != torch.strided or x.is_contiguous() for x in tensors):
            trace = self._dispatcher.cached(key)
            return trace if trace and trace.guard.holds() else self._find(key, call)
        strided_key = key, *(x.layout == torch.strided and x.stride() for x in tensors)
        trace = self._strided.get(strided_key)
        if trace and trace.guard.holds():
            return trace
        try:
            trace = self._find(key, call)
            if not trace.convention.rules.is_contiguous:
                return trace
        except InputError:
            raise
        except Error:
            pass  # it may take a view that only these strides allow
        with self._dispatcher.lock:
            trace = self._trace(None, _strided_blank(self._in_order(*call)), set())
            self._strided[strided_key] = trace
        self._take_names(trace)
        return trace

    def _find(self, key: Hashable, call: Call) -> Trace:
        call = self._in_order(*call)
        leaves, structure = arguments.flatten(call)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        for tensor in tensors:
            if tensor.device != self._place or tensor.layout != torch.strided:
                message = f"an input is {tensor.layout} on {tensor.device}"
                raise InputError(message, hint=f"the graph takes dense tensors on {self._place}")
        kind = str(structure), *map(_specialised, leaves), *((x.dtype, x.ndim) for x in tensors)
        if self._status.trained:
            kind += tuple([x.requires_grad for x in tensors])
        trace_anew = partial(self._trace_anew, kind, tensors, call)
        trace = self._dispatcher.dispatch(key, kind, tensors, trace_anew)
        self._take_names(trace)
        return trace

    def _take_names(self, trace: Trace) -> None:
        self.inputs = trace.convention.inputs
        self.outputs = trace.convention.outputs

    def _trace_anew(self, kind: Hashable, tensors: Sequence[Tensor], call: Call) -> Trace:
        """With a symbol for each size that has varied, if the model allows that."""
        cause = self._changed_state(kind, tensors)
        shapes = [tuple(x.shape) for x in tensors]
        history = self._histories.get(kind) or _ShapeHistory(shapes, self._program_axes or set())
        axes = history.axes_for(shapes)
        failure = None
        trace = self._trace_as_declared(kind, shapes, _blank(call))
        if trace is None and axes:
            try:
                trace = self._trace(kind, _blank(call), axes)
            except Error as error:
                failure = error.message
        if trace is None:
            trace = self._trace(kind, _blank(call), set())
        if failure and not history.has_warned:
            message = f"each shape gets a build of its own, since with symbols for sizes: {failure}"
            hint = "pad the inputs to a few sizes, or keep the sizes out of Python's decisions"
            warnings.warn(f"{message}\n  hint: {hint}", SlowPathWarning, stacklevel=7)
        recording = self._recordings[trace]
        axes |= recording.export.dynamic_axes
        has_warned = history.has_warned or bool(failure)
        self._histories[kind] = _ShapeHistory(history.first, axes, has_warned)
        trace = replace(trace, cause=cause)
        self._recordings[trace] = recording
        return trace

    def _changed_state(self, kind: Hashable, tensors: Sequence[Tensor]) -> str | None:
        """What in Python's state keeps the latest trace for such a call from serving it."""
        for trace in reversed(self._dispatcher.traces):
            if trace.guard.kind == kind and trace.guard.accepts(tensors):
                python = self._recordings[trace].export.python
                return python.guard.broken_by(self._status.has_effects)
        return None

    def _trace_as_declared(self, kind: Hashable, shapes: Shapes, call: Call) -> Trace | None:
        """`dynamic_shapes` serves once, for the first call of the first kind that can take it."""
        is_later_kind = bool(self._histories) and kind not in self._histories
        if self._dynamic_shapes is None or is_later_kind:
            return None
        args, kwargs = call
        bound = self._signature.bind(*args, **kwargs)
        declared = arguments.declared_axes(bound, self._dynamic_shapes)
        try:
            trace = self._trace(kind, call, set(), declared)
        except Error as error:
            # A size of 0 or 1 cannot be traced as a symbol.
            has_small_size = any(size < 2 for shape in shapes for size in shape)
            if has_small_size and internals.is_constraint_violation(error.message):
                return None
            raise
        self._dynamic_shapes = None
        return trace

    def _trace(self, kind: Hashable, call: Call, axes: Axes, declared: Any = None) -> Trace:
        # An interrupt in the midst of PyTorch's own code could leave its flags set.
        deferral = Deferral(yields_to_a_second=True)
        with internals.TRACING_LOCK:
            export = deferral.run(self._export_call, call, axes, declared, deferral)
        python = export.python
        self._status.has_effects |= python.has_effects
        finish = None
        if python.has_effects or export.differentiated:
            in_order = partial(_in_order, self._signature, self._program_axes is None)
            finish = partial(_finish, python, in_order)
        switches = tf32.switches_of(export.imported.module, self._place)
        trace = Trace(
            export.imported.module,
            export.link,
            export.assigned,
            self._convention(export, call),
            ModuleGuard(kind, export.accepts, python, self._status, switches),
            export.imported.fallbacks,
            written_inputs=export.written,
            finish=finish,
            differentiated=export.differentiated,
        )
        self._recordings[trace] = _Recording(export, _blank(call, "meta"))
        return trace

    def _export_call(self, call: Call, axes: Axes, declared: Any, deferral: Deferral) -> Export:
        paths = (path for path, leaf in self._leaves(call).items() if isinstance(leaf, Tensor))
        names = [path.replace(".", "_") for path in paths]
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._place.type, enabled=False),
            self._status.modes.applied(),
        ):
            tracing = TraceContext(
                self._module, self._originals(), call, names, self._place, deferral.deliver
            )
            while True:
                with suppress(MoreInputs):
                    return self._export(tracing, axes, declared)

    def _convention(self, export: Export, call: Call) -> CallingConvention:
        names = iter(export.inputs)
        leaves = [
            Leaf(path, next(names)) if isinstance(x, Tensor) else Leaf(path, value=repr(x))
            for path, x in self._leaves(call).items()
        ]
        fetch = None
        if lifted := export.python.guard.lifted:
            positions = range(len(export.inputs), len(export.inputs) + len(lifted))
            is_written = [position in export.written for position in positions]
            fetch = partial(_fetch, list(zip(lifted, is_written, strict=True)), self._place)
        rules = self._rules(export, leaves)
        return CallingConvention(leaves, export.outputs, rules=rules, lifted=fetch)

    def _rules(self, export: Export, leaves: Sequence[Leaf]) -> Rules:
        parameters = self._signature.parameters
        defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
        required = parameters.keys() - defaults.keys()
        usual = arguments.leaves_by_path(defaults)
        named = []
        for leaf in leaves:
            if leaf.name is not None or leaf.path in required:
                continue
            if leaf.path not in usual or repr(usual[leaf.path]) != leaf.value:
                named.append(leaf.path)
        positional = [name for name, x in parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD]
        optional = [name if name in defaults else None for name in positional]
        return Rules(named, optional, export.depends_on_strides, export.python.writes_arguments)

    def _leaves(self, call: Call) -> dict[str, Any]:
        args, kwargs = call
        named = dict(zip(self._positions(len(args)), args, strict=False))
        return arguments.leaves_by_path(named | kwargs)

    def _positions(self, count: int) -> Iterator[str]:
        """A name for each positional argument."""
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                yield from (f"{name}_{i}" for i in range(count))
            else:
                yield name

    def standalone_traces(self) -> list[Trace]:
        traces = self._dispatcher.traces
        if not traces and self._example is not None:
            self.bind(*_blank(self._example, self._place))
        self._follow()
        for stale in [x for x in traces if not x.guard.holds()]:
            self._find(None, _blank(self._recordings[stale].call, self._place))
        found: list[Trace] = []
        with self._dispatcher.lock:
            for trace in [x for x in traces if x.guard.holds()]:
                recording = self._recordings[trace]
                # Lifted tensors become constants, and may have changed since the last save.
                if recording.standalone is None or trace.convention.lifted:
                    recording.standalone = self._after_warm_up(trace)
                found += recording.standalone
        return found

    def _after_warm_up(self, trace: Trace) -> list[Trace]:
        """A first call may only set something up, such as hooks. Then the second one is saved."""
        recording = self._recordings[trace]
        python = recording.export.python
        if python.carried and not python.results:
            with python.applied(()):
                call = _blank(recording.call, self._place)
                later = self._trace(None, call, recording.export.dynamic_axes)
                if show(later.module) == show(trace.module):
                    return self._with_small_sizes(later)
        return self._with_small_sizes(trace)

    def _with_small_sizes(self, trace: Trace) -> list[Trace]:
        """A trace takes its symbols to be above 1, so a size of 1 needs a trace of its own."""
        recording = self._recordings[trace]
        general = self.standalone(trace)
        found = [general]
        symbols = [name for name, op in ge.symbols(general.module).items() if op.limits[0] == 2]
        for ones in small_subsets(symbols):
            sizes = ge.input_hints(general.module) | dict.fromkeys(ones, 1)
            shapes = [[evaluate(n, sizes) for n in spec.shape] for spec in general.input_specs]
            with suppress(Error), internals.failing_quietly():  # the model may refuse it
                call = _resized(recording.call, iter(shapes), self._place)
                small = self.standalone(self._trace(None, call, recording.export.dynamic_axes))
                narrow_ranges(small, general)
                found.append(small)
        return found

    def standalone(self, trace: Trace) -> Trace:
        if trace not in self._recordings:
            return trace
        return as_standalone(self._recordings[trace].export, trace.convention, self._place)


def _in_order(
    signature: inspect.Signature, normalises: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(str(error), hint=f"the model takes {signature}") from None
    return (bound.args, bound.kwargs) if normalises else (args, kwargs)


def _fetch(lifted: Sequence[tuple[Lifted, bool]], place: torch.device) -> list[Tensor]:
    """Each comes with whether the model writes to it, which a copy on `place` would lose."""
    tensors = []
    for source, is_written in lifted:
        tensor = source.get()
        if is_written and tensor.device != place:
            message = f"the model writes to {source.name!r}, on {tensor.device}"
            raise Error(message, hint=f"move it to {place}, or make it a buffer")
        tensors.append(tensor.to(place))
    return tensors


def _finish(
    python: PythonState, in_order: Callable[..., Call], results: Any, args: Any, kwargs: Any
) -> Any:
    own, for_effects = results
    python.apply(for_effects, in_order(args, kwargs) if python.writes_arguments else None)
    return own


@torch.inference_mode(False)
def _blank(call: Any, place: torch.device | str | None = None) -> Call:
    """With new tensors, which tell a trace nothing of strides, shared memory or earlier traces."""
    return arguments.map_tensors(
        lambda x: torch.empty(
            x.shape, dtype=x.dtype, device=place or x.device, requires_grad=x.requires_grad
        ),
        call,
    )


@torch.inference_mode(False)
def _strided_blank(call: Call) -> Call:
    return arguments.map_tensors(
        lambda x: torch.empty_strided(
            x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad
        ),
        call,
    )


@torch.inference_mode(False)
def _resized(call: Call, shapes: Iterator[Sequence[int]], place: torch.device) -> Call:
    return arguments.map_tensors(lambda x: x.new_empty(next(shapes), device=place), call)


def _specialised(leaf: object) -> Hashable:
    if isinstance(leaf, Tensor):
        return Tensor
    if leaf is None or isinstance(leaf, int | float | str | OTHER_VALUES):
        return leaf if isinstance(leaf, Enum) else repr(leaf)
    hint = "pass tensors, numbers, strings, enums and None, alone or in lists, tuples and dicts"
    raise InputError(f"a graph cannot take a {type(leaf).__name__}", hint=hint)
