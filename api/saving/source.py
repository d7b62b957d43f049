"""Saved traces as the source of a Session's graph."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import func

from transroad.dialects import ge
from transroad.frontends.ir import IrSource
from transroad.frontends.source import Expected, Portable, Source, Trace
from transroad.frontends.torch.arguments import leaves_by_path
from transroad.runtime.execution.library import check_harmless
from transroad.runtime.execution.signature import Signature
from transroad.support.errors import Error, InputError

SHAPES_KEPT = 4096


def check_portable(portable: Portable) -> None:
    """A file runs no code of its own."""
    for op in portable.module.walk():
        if isinstance(op, ge.LibraryOp):
            check_harmless(op.operator.data, op.arguments.data)
        elif isinstance(op, ge.HostOp | ge.AllReduceOp | ge.ReplicatedOp):
            raise Error(f"a {op.name} calls Python", hint="save the graph without it")


class _Trace:
    def __init__(self, portable: Portable, place: torch.device):
        check_portable(portable)
        self.portable, self.source = portable, IrSource(portable.module, place, portable)
        (function,) = (op for op in portable.module.ops if isinstance(op, func.FuncOp))
        self._signature = Signature(function, portable.module)
        self.needs_values = True
        self._constants = [x.to(place) for x in portable.constants]
        counts = len(portable.inputs) + len(self._constants), len(portable.outputs)
        if counts != (len(function.function_type.inputs), len(function.function_type.outputs)):
            raise ValueError("a function does not have the inputs and outputs that are listed")

    def tensors(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Tensor]:
        """In order, if the call is of this kind."""
        call, rules = self.portable.call, self.portable.rules
        values = (*args, *kwargs.values())
        is_plain = all(map(_is_array, values))
        paths = (
            (x.path for x in call if x.name)
            if is_plain
            else (x.path.partition(".")[0] for x in call)
        )
        parameters = [*dict.fromkeys(paths)]
        if len(args) > len(parameters):
            raise InputError(f"expected {len(parameters)} arguments, not {len(args)}")
        for _, ours, theirs in zip(args, parameters, rules.optional, strict=False):
            if "." in ours:  # the source would take no part of a list or dict by itself
                break
            if theirs not in (None, ours):
                raise InputError(
                    f"it was saved with no tensor for {theirs}, so give {ours} by name"
                )
        if rules.is_flat and any(isinstance(x, list | Mapping) for x in values):
            raise InputError(
                "the model writes to a list or dict that it is given, and a file cannot"
            )
        given = leaves_by_path(dict(zip(parameters, args, strict=False)) | kwargs)
        for leaf in (leaf for leaf in call if leaf.name is None):
            if leaf.path in given:
                if (value := repr(given.pop(leaf.path))) != leaf.value:
                    raise InputError(f"{leaf.path} was {leaf.value} when it was saved, not {value}")
            elif leaf.path in rules.named and self.needs_values:
                raise InputError(f"{leaf.path} was {leaf.value} when it was saved, not its default")
        if is_plain:
            return self.source.arguments(args, kwargs)
        names = {leaf.path: leaf.name for leaf in call if leaf.name}
        return self.source.arguments((), {names.get(x, x): value for x, value in given.items()})

    def check(self, tensors: Sequence[Tensor]) -> None:
        signature, inputs = self._signature, [*tensors, *self._constants]
        sizes = dict(zip(signature.limits, signature.solve(inputs, {}), strict=True))
        signature.check(inputs, sizes, self.source.place)
        try:
            signature.check_sizes(sizes)
        except InputError:
            shapes = (
                f"{x}: {list(t.shape)}" for x, t in zip(self.source.inputs, tensors, strict=True)
            )
            raise InputError(f"the sizes of {', '.join(shapes)} are out of range") from None
        if self.portable.rules.is_contiguous and not all(x.is_contiguous() for x in tensors):
            raise InputError("the model can tell strides, and was saved for contiguous inputs")
        for name, value in self.portable.fixed.items():
            if not torch.equal(tensors[self.source.inputs.index(name)].cpu(), value.cpu()):
                raise InputError(f"input {name!r} decides a shape, and has another value")

    def __str__(self) -> str:
        conditions = [f"{x.path}={x.value}" for x in self.portable.call if x.name is None]
        conditions += [f"{name} = {x.tolist()}" for name, x in self.portable.fixed.items()]
        for name, (least, most) in self._signature.limits.items():
            conditions.append(
                f"{name} >= {least}" if most is None else f"{least} <= {name} <= {most}"
            )
        conditions += [f"{guard} >= 0" for guard, _ in self._signature.guards]
        where = f" where {', '.join(conditions)}" if conditions else ""
        return f"{self.source.expected()}{where}"


class SavedSource(Source):
    """A call goes to the first trace that holds for it."""

    def __init__(
        self, portables: Sequence[Portable], place: torch.device, trained: Collection[str] = ()
    ):
        self._trained = frozenset(trained)
        self._traces = [_Trace(portable, place) for portable in portables]
        self._widest = max(self._traces, key=lambda x: len(ge.symbols(x.portable.module)))
        self.inputs, self.outputs = self._widest.source.inputs, self._widest.source.outputs
        self._seen: dict[object, Trace] = {}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Sequence[Tensor]]:
        key = None
        if not kwargs and all([type(x) is Tensor and not x.requires_grad for x in args]):  # noqa: C419
            key = tuple([(x.dtype, x.shape) for x in args])
            if traced := self._seen.get(key):
                return traced, args
        trace, tensors = self._find(args, kwargs)
        assert trace.source.only_trace is not None
        if len(self._seen) >= SHAPES_KEPT:
            self._seen.clear()
        if key is not None and not (trace.portable.fixed or trace.portable.rules.is_contiguous):
            self._seen[key] = trace.source.only_trace
        return trace.source.only_trace, tensors

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Trace, Sequence[Tensor]]:
        found: dict[object, tuple[_Trace, Sequence[Tensor]]] = {}
        problems = {}
        for trace in self._traces:
            try:
                trace.check(tensors := trace.tensors(args, kwargs))
                found.setdefault(tuple(trace.portable.call), (trace, tensors))
            except InputError as error:
                problems[trace] = error.message
        if len(found) == 1:
            return next(iter(found.values()))
        message = "the call fits several saved ones" if found else problems[self._widest]
        kinds = "".join(f"\n    {text}" for text in dict.fromkeys(map(str, self._traces)))
        advice = "name the Python values too" if found else "for others, call it so before saving"
        raise InputError(message, hint=f"{advice}; the saved graph takes{kinds}")

    def assume_values(self) -> None:
        """For a caller that can give only tensors: a Python value is then as it was saved."""
        for trace in self._traces:
            trace.needs_values = False

    def train(self, names: Sequence[str]) -> None:
        """As a step's source, it has the gradients that it was saved with."""
        if new := sorted(set(names) - self._trained):
            hint = "a loaded step trains the parameters that were trained when it was saved"
            raise Error(f"there is no gradient for {new[0]!r}", hint=hint)

    def portable(self) -> list[Portable]:
        return [trace.portable for trace in self._traces]

    def expected(self) -> Expected:
        return self._widest.source.expected()


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or hasattr(value, "__array_interface__")
