"""A `ge` module as the source of a Session's graph."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, SupportsIndex, overload

import numpy as np
import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr
from xdsl.ir import SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import RefType, spec_of
from transroad.dialects.ge.graph import NAME
from transroad.dialects.syntax import where
from transroad.dialects.text import parse
from transroad.dialects.verify import verify
from transroad.frontends.source import Declaration, Fallback, Function, Source, Traced
from transroad.support.arrays import plain_array
from transroad.support.errors import Error, InputError, unknown
from transroad.support.index import evaluate


class Outputs(tuple[Tensor, ...]):
    """A tuple that can also be indexed by name."""

    names: Sequence[str]

    def __new__(cls, tensors: Sequence[Tensor], names: Sequence[str] = ()) -> Self:
        outputs = super().__new__(cls, tensors)
        outputs.names = names
        return outputs

    @overload
    def __getitem__(self, key: SupportsIndex | str) -> Tensor: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[Tensor, ...]: ...
    def __getitem__(self, key: SupportsIndex | str | slice) -> Tensor | tuple[Tensor, ...]:
        if isinstance(key, str):
            if key not in self.names:
                raise unknown("output", key, self.names)
            key = self.names.index(key)
        return super().__getitem__(key)


def read_module(path: Path) -> ModuleOp:
    try:
        return parse(path.read_bytes(), str(path), keeps_names=True)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", hint="check the path") from None


def declarations_of(module: ModuleOp) -> list[Declaration]:
    specs = {name: spec_of(op.type) for name, op in ge.declared_variables(module).items()}
    return [
        Declaration(
            name, getattr(torch, spec.dtype.name), tuple(evaluate(n, {}) for n in spec.shape)
        )
        for name, spec in specs.items()
    ]


class IrSource(Source):
    def __init__(self, module: ModuleOp, place: torch.device):
        verify(module)
        module, self._place = module.clone(), place
        function = _keep_entry(module)
        block, self._name = function.body.block, function.sym_name.data
        assert block.last_op is not None
        self.inputs = _names(block.args, function.arg_attrs, "input")
        self.outputs = _names(block.last_op.operands, function.res_attrs, "output")
        self._mutated = [x.index for x in block.args if isinstance(x.type, RefType)]
        assigns = (op for op in block.ops if isinstance(op, ge.AssignOp))
        assigned = [name for op in assigns if (name := ge.variable_of(op.ref)) is not None]
        calls = (op for op in block.ops if isinstance(op, ge.LibraryOp))
        fallbacks = [Fallback(op.operator.data, "it is a ge.library", where(op)) for op in calls]
        self.only_trace = self._traced = Traced(module, self._link, assigned, fallbacks)

    def bind(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Traced, Sequence[Tensor]]:
        if kwargs or len(args) != len(self.inputs):
            args = self._in_order(args, kwargs)
        for value in args:
            if type(value) is not Tensor or value.requires_grad:
                return self._traced, [*map(self._tensor, args, self.inputs)]
        return self._traced, args

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        hint = f"the inputs are {', '.join(self.inputs) or 'none'}"
        if len(args) > len(self.inputs):
            raise InputError(f"expected {len(self.inputs)} inputs, not {len(args)}", hint=hint)
        named = self.inputs[len(args) :]
        for name in kwargs.keys() - set(named):
            problem = "is given twice" if name in self.inputs else "is unknown"
            raise InputError(f"the input {name!r} {problem}", hint=hint)
        for name in named:
            if name not in kwargs:
                raise InputError(f"the input {name!r} is missing", hint=hint)
        return (*args, *(kwargs[name] for name in named))

    def _tensor(self, value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            return value.detach()
        if not hasattr(value, "__array_interface__"):
            return value
        tensor = torch.from_numpy(plain_array(value, f"input {name!r}")).to(self._place)
        is_shared = tensor.data_ptr() == value.__array_interface__["data"][0]
        if self.inputs.index(name) in self._mutated and (np.isscalar(value) or not is_shared):
            raise InputError(
                f"input {name!r} cannot be written where it lies", hint="pass a tensor"
            )
        return tensor

    def _link(
        self, functions: Mapping[str, Function], _: Callable[[str], Tensor]
    ) -> Callable[[Sequence[Tensor]], Outputs]:
        function, names, mutated = functions[self._name], self.outputs, self._mutated

        def call(tensors: Sequence[Tensor]) -> Outputs:
            results = function(tensors, {})
            for position in mutated:
                torch.autograd.graph.increment_version(tensors[position])
            return Outputs(results, names)

        return call


def _keep_entry(module: ModuleOp) -> func.FuncOp:
    """Removes all functions but `@main`, or the only one, and checks that it is plain `ge`."""
    for op in module.walk():
        is_planned = isinstance(op, ge.VariableOp) and (op.road or op.refresh)
        if is_planned or op.name.startswith(("kernel.", "task.")):
            message = f"a Session takes a graph before it is compiled, but here is {op.name}"
            raise Error(message, where=where(op), hint="give it the input of transroad-opt")
    functions = [op for op in module.ops if isinstance(op, func.FuncOp) and op.body.blocks]
    entries = [op for op in functions if len(functions) == 1 or op.sym_name.data == "main"]
    if not entries:
        raise Error(f"the module has {len(functions)} functions", hint="name one of them @main")
    for function in functions:
        if function is not entries[0]:
            module.body.block.erase_op(function)
    return entries[0]


def _names(
    values: Sequence[SSAValue], attributes: ArrayAttr[DictionaryAttr] | None, stem: str
) -> tuple[str, ...]:
    names: list[str] = []
    for position, value in enumerate(values):
        given = attributes.data[position].data.get(NAME) if attributes else None
        name = given.data if isinstance(given, StringAttr) else value.name_hint
        names.append(name if name and name not in names else f"{stem}{position}")
    return tuple(names)
