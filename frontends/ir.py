"""A `ge` module as the source of a Session's graph."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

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
from transroad.frontends.named import NamedSource, Outputs, label_of
from transroad.frontends.source import (
    Declaration,
    Expected,
    Fallback,
    Function,
    Leaf,
    Portable,
    Trace,
)
from transroad.support import limits
from transroad.support.errors import Error
from transroad.support.index import evaluate
from transroad.support.library_call import OWN_OPERATORS
from transroad.support.utils.files import read_bytes


def read_module(path: Path) -> ModuleOp:
    return parse(read_bytes(path, limits.TEXT_BYTES), label_of(path), keeps_names=True)


def declarations_of(module: ModuleOp) -> list[Declaration]:
    specs = {name: spec_of(op.type) for name, op in ge.declared_variables(module).items()}
    return [
        Declaration(
            name, getattr(torch, spec.dtype.name), tuple(evaluate(n, {}) for n in spec.shape)
        )
        for name, spec in specs.items()
    ]


class IrSource(NamedSource):
    def __init__(self, module: ModuleOp, place: torch.device, like: Portable | None = None):
        """`like` gives a saved graph its names and constants."""
        verify(module)
        module, self.place = module.clone(), place
        function = _keep_entry(module)
        block, self._name = function.body.block, function.sym_name.data
        assert block.last_op is not None
        self.inputs = _names(block.args, function.arg_attrs, "input")
        self.outputs = _names(block.last_op.operands, function.res_attrs, "output")
        self._constants = [x.to(place) for x in like.constants] if like else []
        if like:
            self.inputs, self.outputs = tuple(like.inputs), tuple(like.outputs)
        self._mutated = [x.index for x in block.args if isinstance(x.type, RefType)]
        self.mutated = [self.inputs[position] for position in self._mutated]
        assigns = (op for op in block.ops if isinstance(op, ge.AssignOp))
        assigned = [name for op in assigns if (name := ge.variable_of(op.ref)) is not None]
        calls = (op for op in block.ops if isinstance(op, ge.LibraryOp))
        fallbacks = [
            Fallback(op.operator.data, "it is a ge.library", where(op))
            for op in calls
            if op.operator.data not in OWN_OPERATORS
        ]
        self.only_trace = self._traced = Trace(
            module, self._link, assigned, fallbacks, writes_inputs=bool(self._mutated)
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Sequence[Tensor]]:
        return self._traced, self.arguments(args, kwargs)

    def portable(self) -> list[Portable]:
        return [Portable(self._traced.module, [Leaf(x, x) for x in self.inputs], self.outputs)]

    def expected(self) -> Expected:
        return Expected.of(self._traced.module, self.inputs)

    def _link(
        self, functions: Mapping[str, Function], _: Callable[[str], Tensor]
    ) -> Callable[[Sequence[Tensor]], Outputs]:
        function, names, mutated = functions[self._name], self.outputs, self._mutated
        constants = self._constants

        def call(tensors: Sequence[Tensor]) -> Outputs:
            results = function([*tensors, *constants] if constants else tensors, {})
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
