"""A `ge` module as a standalone trace, and as the source of a Session's graph."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import RefType, spec_of
from transroad.dialects.ge.graph import NAME
from transroad.dialects.syntax import where
from transroad.dialects.text import parse
from transroad.dialects.verify import verify
from transroad.frontends.named import NamedInputs, Outputs, label_of
from transroad.frontends.source import (
    CallingConvention,
    Declaration,
    Expected,
    Fallback,
    Function,
    Guard,
    Source,
    Trace,
    only_function,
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


class IrSource(Source):
    def __init__(self, module: ModuleOp, place: torch.device):
        module = entry_module(module)
        function = only_function(module)
        block = function.body.block
        assert block.last_op is not None
        self.inputs = _names(block.args, function.arg_attrs, "input")
        self.outputs = _names(block.last_op.operands, function.res_attrs, "output")
        convention = CallingConvention.by_name(self.inputs, self.outputs)
        self.only_trace = self._trace = standalone_trace(module, convention, place)
        self._named = named_inputs(self._trace, place)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Trace, Sequence[Tensor]]:
        return self._trace, self._named.bind(args, kwargs)

    def standalone_traces(self) -> list[Trace]:
        return [self._trace]

    def expected(self) -> Expected:
        return Expected.of(self._trace)


def standalone_trace(
    module: ModuleOp, convention: CallingConvention, place: torch.device, guard: Guard | None = None
) -> Trace:
    """The module has one function, which takes the call's tensors and then the constants."""
    function = only_function(module)
    name = function.sym_name.data
    mutated = _mutated_inputs(function)
    outputs = tuple(convention.outputs)

    def link(
        functions: Mapping[str, Function], _: Callable[[str], Tensor]
    ) -> Callable[[Sequence[Tensor]], Outputs]:
        compiled = functions[name]
        with torch.inference_mode(False):
            constants = [x.to(place) for x in convention.constants]

        def call(tensors: Sequence[Tensor]) -> Outputs:
            return Outputs(compiled([*tensors, *constants] if constants else tensors, {}), outputs)

        def mutating_call(tensors: Sequence[Tensor]) -> Outputs:
            results = call(tensors)
            torch.autograd.graph.increment_version([tensors[position] for position in mutated])
            return results

        return mutating_call if mutated else call

    assigned = []
    fallbacks = []
    for op in module.walk():
        if isinstance(op, ge.AssignOp) and (variable := ge.variable_of(op.ref)) is not None:
            assigned.append(variable)
        elif isinstance(op, ge.LibraryOp) and op.operator.data not in OWN_OPERATORS:
            fallbacks.append(Fallback(op.operator.data, "it is a ge.library", where(op)))
    return Trace(
        module, link, assigned, convention, guard or Guard(), fallbacks, written_inputs=mutated
    )


def named_inputs(trace: Trace, place: torch.device) -> NamedInputs:
    """Those of a standalone trace."""
    names = trace.convention.inputs
    mutated = [names[position] for position in _mutated_inputs(only_function(trace.module))]
    return NamedInputs(names, place, str(Expected.of(trace)), mutated)


def _mutated_inputs(function: func.FuncOp) -> list[int]:
    return [x.index for x in function.body.block.args if isinstance(x.type, RefType)]


def entry_module(module: ModuleOp) -> ModuleOp:
    """A copy with no function but `@main`, or the only one, and its callees.

    It must be plain `ge`.
    """
    verify(module)
    module = module.clone()
    for op in module.walk():
        _check_plain(op)
    functions = [op for op in module.ops if isinstance(op, func.FuncOp) and op.body.blocks]
    functions = [op for op in functions if op not in ge.callees(module).values()]
    entries = [op for op in functions if len(functions) == 1 or op.sym_name.data == "main"]
    if not entries:
        raise Error(f"the module has {len(functions)} functions", hint="name one of them @main")
    called = {op.callee_name for op in entries[0].body.ops if isinstance(op, ge.LayerCallOp)}
    for op in list(module.ops):
        if isinstance(op, func.FuncOp) and op is not entries[0] and op.sym_name.data not in called:
            module.body.block.erase_op(op)
    return module


def _check_plain(op: Operation) -> None:
    if isinstance(op, ge.VariableOp) and op.tied:  # only the store knows which names share memory
        message = f"a Session ties variables itself, but @{op.sym_name.data} is marked `tied`"
        hint = f"write {op.tied} in its place, or run transroad-opt -p merge-tied-variables"
        raise Error(message, where=where(op), hint=hint)
    if isinstance(op, ge.VariableOp) and op.road:
        found = f"@{op.sym_name.data} has a `road`"
    elif isinstance(op, ge.VariableOp) and (op.precision or op.encoding):
        message = f"a Session quantizes variables itself, but @{op.sym_name.data} says how"
        raise Error(message, where=where(op), hint="use the Session's option precision")
    elif isinstance(op, ge.DerivedOp) or op.name.startswith(("kernel.", "task.")):
        found = f"here is {op.name}"
    else:
        return
    message = f"a Session takes a graph before it is compiled, but {found}"
    hint = "give it the input of transroad-opt; docs/compiler-guide.md shows how to edit a schedule"
    raise Error(message, where=where(op), hint=hint)


def _names(
    values: Sequence[SSAValue], attributes: ArrayAttr[DictionaryAttr] | None, stem: str
) -> tuple[str, ...]:
    names: list[str] = []
    for position, value in enumerate(values):
        given = attributes.data[position].data.get(NAME) if attributes else None
        name = given.data if isinstance(given, StringAttr) else value.name_hint
        names.append(name if name and name not in names else f"{stem}{position}")
    return tuple(names)
