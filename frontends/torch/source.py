"""Chooses the trace of a module that holds for a call, and makes one if there is none.

The first shape of a call is traced as it is. A size that then varies becomes a symbol.
"""

import inspect
import warnings
from abc import abstractmethod
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from transroad.dialects import ge
from transroad.dialects.text import show
from transroad.frontends.source import Expected, Portable, Rules, Source, Traced, small_subsets
from transroad.frontends.torch import arguments
from transroad.frontends.torch.internals import TRACING_LOCK, failing_quietly
from transroad.frontends.torch.python.originals import Originals
from transroad.frontends.torch.python.state import PythonState
from transroad.frontends.torch.tracing.calling import Export
from transroad.frontends.torch.tracing.context import MoreInputs, TraceContext
from transroad.frontends.torch.tracing.guards import Shapes
from transroad.frontends.torch.tracing.modes import Flags, GraphModes, StepModes
from transroad.frontends.torch.tracing.standalone import as_portable
from transroad.support.errors import Error, InputError
from transroad.support.index import evaluate
from transroad.support.utils.interrupts import Deferral
from transroad.support.utils.slow_path import SlowPathWarning

TRACES_KEPT = 64
SHAPES_KEPT = 4096

OTHER_VALUES = Enum | torch.dtype | torch.device | complex | bytes | range
"""Beside numbers, strings and None, the immutable values that a call is specialised on."""

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Family:
    """Calls that differ only in their tensors' sizes."""

    first: Shapes
    dynamic_axes: set[tuple[int, int]] = field(default_factory=set)
    has_warned: bool = False


@dataclass(eq=False)
class _Trace:
    export: Export
    call: Call
    """The one that it was made for, without its data."""
    trained: Sequence[str]
    modes: Flags | None
    """None if no code has asked for one."""
    kind: Hashable = None
    portables: list[Portable] | None = None


class TracedSource(Source):
    _trained: Sequence[str] = ()
    _dynamic_shapes: Any = None
    _program_axes: set[tuple[int, int]] | None = None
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
        self._module, self._signature, self._modes, self._place = module, signature, modes, place
        self.inputs, self.outputs = tuple(signature.parameters), ()
        self._traces: deque[_Trace] = deque()
        self._families: dict[Hashable, _Family] = {}
        self._seen: dict[Hashable, _Trace] = {}
        self._strided: dict[Hashable, _Trace] = {}
        """Each for one call's very sizes and strides."""
        self._has_effects, self._lock = False, Lock()

    @abstractmethod
    def _originals(self) -> Originals: ...

    @abstractmethod
    def _export(self, tracing: TraceContext, axes: set[tuple[int, int]], declared: Any) -> Export:
        """The sizes that are symbols are as `declared` for each tensor, or else on these `axes`."""

    def _follow(self) -> None:
        """Catches up with the user's module, as far as it is to."""
        self._modes.follow()

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Traced, Sequence[Tensor]]:
        self._follow()
        if kwargs or not all([isinstance(x, Tensor) for x in args]):  # noqa: C419
            args, kwargs = self._in_order(args, kwargs)
            leaves, structure = arguments.flatten((args, kwargs))
            tensors: Sequence[Tensor] = [x for x in leaves if isinstance(x, Tensor)]
            values = str(structure), *map(_specialised, leaves)
        else:
            tensors, values = args, None
        key: tuple[object, ...] = values, *[(x.dtype, x.shape, x.device, x.layout) for x in tensors]
        if self._trained:
            key += tuple([x.requires_grad for x in tensors])
        found = self._seen.get(key)
        if found is None or found.export.depends_on_strides or not self._holds(found):
            found = self._find_for_strides(key, tensors, (args, kwargs))
        if found.export.python.guard.lifted:
            tensors = [*tensors, *self._lifted(found.export, len(tensors))]
        return found.export.traced, tensors

    def _lifted(self, export: Export, count: int) -> Iterator[Tensor]:
        for position, lifted in enumerate(export.python.guard.lifted, count):
            tensor = lifted.get()
            if tensor.device != self._place and position in export.written:
                message = f"the model writes to {lifted.places[0][0].name!r}, on {tensor.device}"
                raise Error(message, hint=f"move it to {self._place}, or make it a buffer")
            yield tensor.to(self._place)

    def _holds(self, trace: _Trace) -> bool:
        is_alike = trace.trained == self._trained and trace.modes in (None, self._modes.flags)
        return is_alike and not trace.export.python.guard.broken_by(self._has_effects)

    def portable(self) -> list[Portable]:
        if not self._traces and self._example is not None:
            self.bind(*_blank(self._example, self._place))
        self._follow()
        for stale in [x for x in self._traces if not self._holds(x)]:
            self._find(None, _blank(stale.call, self._place))
        with self._lock:
            traces = [*filter(self._holds, self._traces)]
            for trace in traces:
                if trace.portables is None or trace.export.python.guard.lifted:
                    trace.portables = self._when_warm(trace)
            return [x for trace in traces for x in trace.portables or ()]

    def _when_warm(self, trace: _Trace) -> list[Portable]:
        """A first call may only set something up, such as hooks, and compute as later ones do."""
        python = trace.export.python
        if python.carried and not python.results:
            with python.applied(()):
                later = self._trace(_blank(trace.call, self._place), trace.export.dynamic_axes)
                if show(later.export.traced.module) == show(trace.export.traced.module):
                    return self._with_small_sizes(later)
        return self._with_small_sizes(trace)

    def _with_small_sizes(self, trace: _Trace) -> list[Portable]:
        """A trace takes its symbols to be above 1, so a size of 1 needs a trace of its own."""
        leaves = self._leaves(trace.call)
        portables = [whole := as_portable(trace.export, leaves, self._rules(trace))]
        expected = Expected.of(whole.module, whole.inputs)
        symbols = [name for name, op in ge.symbols(whole.module).items() if op.limits[0] == 2]
        for ones in small_subsets(symbols):
            sizes = {**expected.size_hints, **dict.fromkeys(ones, 1)}
            shapes = ([evaluate(n, sizes) for n in x.shape] for x in expected.specs.values())
            with suppress(Error), failing_quietly():  # the model may refuse it
                call = _resized(trace.call, shapes, self._place)
                small = self._trace(call, trace.export.dynamic_axes)
                portables.append(as_portable(small.export, leaves, self._rules(small), whole))
        return portables

    def _rules(self, trace: _Trace) -> Rules:
        parameters = self._signature.parameters
        defaults = {x: y.default for x, y in parameters.items() if y.default is not y.empty}
        required = parameters.keys() - defaults.keys()
        usual = {x: repr(y) for x, y in arguments.leaves_by_path(defaults).items()}
        named = [
            path
            for path, leaf in self._leaves(trace.call).items()
            if not isinstance(leaf, Tensor)
            and path not in required
            and usual.get(path) != repr(leaf)
        ]
        positions = (x for x, y in parameters.items() if y.kind <= y.POSITIONAL_OR_KEYWORD)
        optional = [name if name in defaults else None for name in positions]
        export = trace.export
        return Rules(named, optional, export.depends_on_strides, export.python.writes_arguments)

    def _leaves(self, call: Call) -> dict[str, Any]:
        args, kwargs = call
        named = dict(zip(self._positions(len(args)), args, strict=False))
        return arguments.leaves_by_path(named | kwargs)

    def _positions(self, count: int) -> Iterator[str]:
        for name, parameter in self._signature.parameters.items():
            is_many = parameter.kind is parameter.VAR_POSITIONAL
            yield from (f"{name}_{i}" for i in range(count)) if is_many else [name]

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """One spelling for each call. An exported program knows only the one it was traced with."""
        return _in_order(self._signature, self._program_axes is None, args, kwargs)

    def _find_for_strides(self, key: Hashable, tensors: Sequence[Tensor], call: Call) -> _Trace:
        """Contiguous copies stand in for the inputs, unless the model could tell."""
        if all(x.layout != torch.strided or x.is_contiguous() for x in tensors):
            found = self._seen.get(key)
            return found if found and self._holds(found) else self._find(key, call)
        exact = key, *(x.layout == torch.strided and x.stride() for x in tensors)
        if (found := self._strided.get(exact)) and self._holds(found):
            return found
        try:
            if not (found := self._find(key, call)).export.depends_on_strides:
                return found
        except InputError:
            raise
        except Error:
            pass  # it may take a view that only these strides allow
        with self._lock:
            found = self._trace(_strided_blank(self._in_order(*call)), set())
            if len(self._strided) >= TRACES_KEPT:
                del self._strided[next(iter(self._strided))]
            self._strided[exact] = found
            self.inputs, self.outputs = found.export.inputs, found.export.outputs
        return found

    def _find(self, key: Hashable, call: Call) -> _Trace:
        leaves, structure = arguments.flatten(call := self._in_order(*call))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        for tensor in tensors:
            if tensor.device != self._place or tensor.layout != torch.strided:
                message = f"an input is {tensor.layout} on {tensor.device}"
                raise InputError(message, hint=f"the graph takes dense tensors on {self._place}")
        kind = str(structure), *map(_specialised, leaves), *((x.dtype, x.ndim) for x in tensors)
        kind += tuple([x.requires_grad for x in tensors if self._trained])
        shapes = [tuple(x.shape) for x in tensors]
        with self._lock:
            alike = [x for x in self._traces if x.kind == kind and x.export.accepts(shapes)]
            found = next(filter(self._holds, alike), None)
            if found is None:
                changed = alike and alike[-1].export.python.guard.broken_by(self._has_effects)
                found = self._add(kind, shapes, call)
                found.export = _because(found.export, changed or None)
            if len(self._seen) >= SHAPES_KEPT:
                self._seen.clear()
            self._seen[key] = found
            self.inputs, self.outputs = found.export.inputs, found.export.outputs
        return found

    def _add(self, kind: Hashable, shapes: Shapes, call: Call) -> _Trace:
        family = self._families.get(kind) or _Family(shapes, set(self._program_axes or ()))
        pairs = enumerate(zip(family.first, shapes, strict=True))
        varying = {(i, a) for i, (x, y) in pairs for a in range(len(x)) if x[a] != y[a]}
        axes, failure = family.dynamic_axes | varying, None
        found = self._trace_as_declared(kind, shapes, _blank(call))
        if found is None and axes:
            try:
                found = self._trace(_blank(call), axes)
            except Error as error:
                failure = error.message
        found = found or self._trace(_blank(call), set())
        if failure and not family.has_warned:
            message = f"each shape gets a build of its own, since with symbols for sizes: {failure}"
            hint = "pad the inputs to a few sizes, or keep the sizes out of Python's decisions"
            warnings.warn(f"{message}\n  hint: {hint}", SlowPathWarning, stacklevel=6)
        axes |= found.export.dynamic_axes
        self._families[kind] = _Family(family.first, axes, family.has_warned or bool(failure))
        found.kind = kind
        self._traces.append(found)
        if len(self._traces) > TRACES_KEPT:
            self._families.pop(self._traces.popleft().kind, None)
            self._seen.clear()
        return found

    def _trace_as_declared(self, kind: Hashable, shapes: Shapes, call: Call) -> _Trace | None:
        """`dynamic_shapes` serves once, for the first call of the first kind that can take it."""
        if self._dynamic_shapes is None or (self._traces and kind not in self._families):
            return None
        bound = self._signature.bind(*call[0], **call[1])
        declared = arguments.declared_axes(bound, self._dynamic_shapes)
        try:
            found = self._trace(call, set(), declared)
        except Error as error:
            # A size of 0 or 1 cannot be traced as a symbol.
            has_small_size = any(size < 2 for shape in shapes for size in shape)
            if has_small_size and "Constraints violated" in error.message:
                return None
            raise
        self._dynamic_shapes = None
        return found

    def _trace(self, call: Call, axes: set[tuple[int, int]], declared: Any = None) -> _Trace:
        # An interrupt in the midst of PyTorch's own code could leave its flags set.
        deferral = Deferral(yields_to_a_second=True)
        with TRACING_LOCK:
            export = deferral.run(self._trace_alone, call, axes, declared, deferral)
        self._has_effects |= export.python.has_effects
        if export.python.has_effects or export.traced.differentiated:
            order = partial(_in_order, self._signature, self._program_axes is None)
            traced = replace(export.traced, finish=partial(_finish, export.python, order))
            export = replace(export, traced=traced)
        modes = self._modes.flags if export.python.reads_mode else None
        return _Trace(export, _blank(call, "meta"), self._trained, modes)

    def _trace_alone(
        self, call: Call, axes: set[tuple[int, int]], declared: Any, deferral: Deferral
    ) -> Export:
        paths = (path for path, leaf in self._leaves(call).items() if isinstance(leaf, Tensor))
        names = [path.replace(".", "_") for path in paths]
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self._place.type, enabled=False),
            self._modes.applied(),
        ):
            originals = self._originals()
            tracing = TraceContext(
                self._module, originals, call, names, self._place, deferral.deliver
            )
            while True:
                with suppress(MoreInputs):
                    return self._export(tracing, axes, declared)


def _in_order(
    signature: inspect.Signature, normalises: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(str(error), hint=f"the model takes {signature}") from None
    return (bound.args, bound.kwargs) if normalises else (args, kwargs)


def _finish(python: PythonState, order: Any, results: Any, args: Any, kwargs: Any) -> Any:
    own, for_effects = results
    python.apply(for_effects, order(args, kwargs) if python.writes_arguments else None)
    return own


def _because(export: Export, changed: str | None) -> Export:
    return replace(export, traced=replace(export.traced, cause=changed))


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
