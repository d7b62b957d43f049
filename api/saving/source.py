"""Saved traces as the source of a Session's graph."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.frontends.dispatcher import Dispatcher
from transroad.frontends.ir import named_inputs
from transroad.frontends.source import (
    Expected,
    Guard,
    Source,
    Trace,
    only_function,
)
from transroad.frontends.torch.arguments import leaves_by_path
from transroad.runtime.execution.library import check_harmless
from transroad.runtime.execution.signature import Signature
from transroad.support.errors import Error, InputError
from transroad.support.index import variables


def check_runs_no_code(module: ModuleOp) -> None:
    for op in module.walk():
        if isinstance(op, ge.LibraryOp):
            check_harmless(op.operator.data, op.arguments.data)
        elif isinstance(op, ge.HostOp | ge.AllReduceOp | ge.ReplicatedOp):
            raise Error(f"a {op.name} calls Python", hint="save the graph without it")


def signature_of(module: ModuleOp) -> ModuleOp:
    """Its symbols, and a function with the same inputs and guards that computes nothing."""
    original = only_function(module)
    function = func.FuncOp("main", (original.function_type.inputs.data, ()))
    for new, old in zip(function.args, original.args, strict=True):
        new.name_hint = old.name_hint
    bound = ge.bound_symbols(module)
    required = (op for op in original.body.ops if isinstance(op, ge.RequireOp))
    guards = [op.clone() for op in required if bound.isdisjoint(variables(*op.guards.data))]
    function.body.block.add_ops([*guards, func.ReturnOp()])
    symbols = (op.clone() for name, op in ge.symbols(module).items() if name not in bound)
    return ModuleOp([*symbols, function])


@dataclass(frozen=True)
class LazyTrace:
    signature: Trace
    """It serves the same calls, and may compute nothing."""
    read: Callable[[], Trace]
    """Gives the same standalone trace each time."""


class SavedSource(Source):
    def __init__(self, saved: Sequence[LazyTrace], place: torch.device, trained: Collection[str]):
        """The guards are made here, from the signatures' IR."""
        self._trained = frozenset(trained)
        self._assumes_values = False
        self._guards = [SignatureGuard(x.signature, place) for x in saved]
        pairs = zip(saved, self._guards, strict=True)
        self._readers = {replace(x.signature, guard=guard): x.read for x, guard in pairs}
        traces = [*self._readers]
        self._dispatcher = Dispatcher(traces)
        self._binders = {guard.kind: guard.binder for guard in self._guards}
        symbols = [len(ge.symbols(trace.module)) for trace in traces]
        self._widest = self._guards[symbols.index(max(symbols))]
        """That of the trace with the most symbols, which stands for the graph in messages."""
        self.inputs = self._widest.convention.inputs
        self.outputs = self._widest.convention.outputs

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Sequence[Tensor]]:
        key = None
        if not kwargs and all([type(x) is Tensor and not x.requires_grad for x in args]):  # noqa: C419
            key = tuple([(x.dtype, x.shape) for x in args])
            if trace := self._dispatcher.cached(key):
                return self._readers[trace](), args
        trace, tensors = self._find(args, kwargs)
        self._dispatcher.remember(key, trace)
        return self._readers[trace](), tensors

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Trace, Sequence[Tensor]]:
        """A call that leaves out Python values may fit several kinds, so all are tried."""
        found: dict[Hashable, tuple[Trace, Sequence[Tensor]]] = {}
        for kind, binder in self._binders.items():
            try:
                tensors = binder.bind(args, kwargs, self._assumes_values)
            except InputError:
                continue
            if trace := self._dispatcher.find(kind, tensors):
                found.setdefault(tuple(trace.convention.call), (trace, tensors))
        if len(found) == 1:
            return next(iter(found.values()))
        if found:
            raise self._refusal("the call fits several saved ones", "name the Python values too")
        raise self._refusal(self._problem(args, kwargs), "for others, call it so before saving")

    def _problem(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        try:
            self._widest.check(self._widest.binder.bind(args, kwargs, self._assumes_values))
        except InputError as error:
            return error.message
        return "the call fits no saved one"

    def _refusal(self, message: str, advice: str) -> InputError:
        kinds = "".join(f"\n    {text}" for text in dict.fromkeys(map(str, self._guards)))
        return InputError(message, hint=f"{advice}; the saved graph takes{kinds}")

    def assume_values(self) -> None:
        """For a caller that can give only tensors: a Python value is then as it was saved."""
        self._assumes_values = True

    def train(self, names: Sequence[str]) -> None:
        """As a step's source, it has the gradients that it was saved with."""
        if new := sorted(set(names) - self._trained):
            hint = "a loaded step trains the parameters that were trained when it was saved"
            raise Error(f"there is no gradient for {new[0]!r}", hint=hint)

    def standalone_traces(self) -> list[Trace]:
        return [read() for read in self._readers.values()]

    def expected(self) -> Expected:
        return self._widest.expected


class SignatureGuard(Guard):
    """Reads a trace's conditions off its IR: its types, its symbols' ranges and `ge.require`."""

    def __init__(self, trace: Trace, place: torch.device):
        self.convention = convention = trace.convention
        self.expected = Expected.of(trace)
        self.binder = _ArgumentBinder(trace, place)
        self.kind = self.binder.kind
        self.is_cacheable = not (convention.fixed or convention.rules.is_contiguous)
        self._place = place
        self._signature = Signature(only_function(trace.module), trace.module)
        self._constants = [x.to(place) for x in convention.constants]

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        try:
            self.check(tensors)
        except InputError:
            return False
        return True

    def check(self, tensors: Sequence[Tensor]) -> None:
        signature, convention = self._signature, self.convention
        inputs = [*tensors, *self._constants]
        sizes = dict(zip(signature.limits, signature.solve(inputs, {}), strict=True))
        signature.check(inputs, sizes, self._place)
        try:
            signature.check_sizes(sizes)
        except InputError:
            pairs = zip(convention.inputs, tensors, strict=True)
            shapes = ", ".join(f"{name}: {list(x.shape)}" for name, x in pairs)
            raise InputError(f"the sizes of {shapes} are out of range") from None
        if convention.rules.is_contiguous and not all(x.is_contiguous() for x in tensors):
            raise InputError("the model can tell strides, and was saved for contiguous inputs")
        for name, value in convention.fixed.items():
            if not torch.equal(tensors[convention.inputs.index(name)].cpu(), value.cpu()):
                raise InputError(f"input {name!r} decides a shape, and has another value")

    def __str__(self) -> str:
        conditions = [f"{x.path}={x.value}" for x in self.convention.call if x.name is None]
        conditions += [f"{name} = {x.tolist()}" for name, x in self.convention.fixed.items()]
        for name, (least, most) in self._signature.limits.items():
            conditions.append(
                f"{name} >= {least}" if most is None else f"{least} <= {name} <= {most}"
            )
        conditions += [f"{guard} >= 0" for guard, _ in self._signature.guards]
        where = f" where {', '.join(conditions)}" if conditions else ""
        return f"{self.expected}{where}"


class _ArgumentBinder:
    """Finds a call's tensors as the source's Python signature would, from the saved convention."""

    def __init__(self, trace: Trace, place: torch.device):
        call, rules = trace.convention.call, trace.convention.rules
        self._rules = rules
        self._inputs = named_inputs(trace, place)
        self._names = {leaf.path: leaf.name for leaf in call if leaf.name}
        self._values = [leaf for leaf in call if leaf.name is None]
        self._parameters = list(dict.fromkeys(leaf.path.partition(".")[0] for leaf in call))
        self.kind = (
            tuple(call),
            tuple(rules.named),
            tuple(rules.optional),
            rules.is_flat,
            tuple(self._inputs.mutated),
        )
        """Equal for binders that treat every call alike."""

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], assumes_values: bool
    ) -> Sequence[Tensor]:
        """A call of tensors alone gives them one by one, whatever containers they were saved in."""
        values = (*args, *kwargs.values())
        has_only_tensors = all(map(_is_array, values))
        parameters = list(self._names) if has_only_tensors else self._parameters
        self._check_positions(len(args), parameters)
        if self._rules.is_flat and any(isinstance(x, list | Mapping) for x in values):
            message = "the model writes to a list or dict that it is given, and a file cannot"
            raise InputError(message)
        given = leaves_by_path(dict(zip(parameters, args, strict=False)) | kwargs)
        for leaf in self._values:
            if leaf.path in given:
                if (value := repr(given.pop(leaf.path))) != leaf.value:
                    raise InputError(f"{leaf.path} was {leaf.value} when it was saved, not {value}")
            elif leaf.path in self._rules.named and not assumes_values:
                raise InputError(f"{leaf.path} was {leaf.value} when it was saved, not its default")
        if has_only_tensors:
            return self._inputs.bind(args, kwargs)
        return self._inputs.bind((), {self._names.get(path, path): x for path, x in given.items()})

    def _check_positions(self, count: int, parameters: Sequence[str]) -> None:
        """Refuses a positional argument that the source would take for another parameter."""
        if count > len(parameters):
            raise InputError(f"expected {len(parameters)} arguments, not {count}")
        for ours, theirs in zip(parameters[:count], self._rules.optional, strict=False):
            if "." in ours:  # the source would take no part of a list or dict by itself
                break
            if theirs not in (None, ours):
                message = f"it was saved with no tensor for {theirs}, so give {ours} by name"
                raise InputError(message)


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "__array_interface__")
