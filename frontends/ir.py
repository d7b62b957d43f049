"""A module of IR as a standalone trace, and as the source of a Session's graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge, task
from transroad.dialects.attributes import RefType, spec_of
from transroad.dialects.names import input_names, output_names
from transroad.dialects.safety import make_safe
from transroad.dialects.stages import (
    assigned_variables,
    callee_names,
    entry_points,
    first_decision,
    is_of_a_step,
)
from transroad.dialects.syntax import where
from transroad.dialects.text import parse
from transroad.dialects.verify import verify
from transroad.frontends.compiled import all_or_nothing
from transroad.frontends.embedding import take_initializers, take_literals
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
from transroad.support.encoding import part_names
from transroad.support.errors import Error
from transroad.support.index import evaluate
from transroad.support.library_call import OWN_OPERATORS
from transroad.support.utils.files import read_bytes


def read_module(path: Path) -> ModuleOp:
    return parse(read_bytes(path, limits.TEXT_BYTES), label_of(path), keeps_names=True)


def open_module(module: ModuleOp, place: torch.device) -> tuple["IrSource", list[Declaration]]:
    """It may be from any point of the pipeline."""
    module = entry_module(module)
    for op in filter(is_of_a_step, module.walk()):
        hint = "run the saved Session itself, or the IR of its model's own graph"
        message = "a training step's IR cannot run alone, since its optimizer is not in it"
        raise Error(message, where=where(op), hint=hint)
    firsts = take_initializers(module)
    declarations = [
        replace(x, value=firsts[x.name], is_transient=True, is_buffer=True)
        if x.name in firsts
        else x
        for x in declarations_of(module)
    ]
    return IrSource(module, place), declarations


def declarations_of(module: ModuleOp) -> list[Declaration]:
    """Codes and scales are no variables to a Session, but parts of one."""
    encoded, parts = ge.encoded_variables(module), _owners_of_parts(module)
    specs = {
        x: spec_of(op.type) for x, op in ge.declared_variables(module).items() if x not in parts
    }
    specs |= {name: spec_of(op.declared) for name, op in encoded.items()}
    return [
        Declaration(
            name, getattr(torch, spec.dtype.name), tuple(evaluate(n, {}) for n in spec.shape)
        )
        for name, spec in specs.items()
    ]


def _owners_of_parts(module: ModuleOp) -> dict[str, str]:
    return {part: name for name in ge.encoded_variables(module) for part in part_names(name)}


class IrSource(Source):
    def __init__(self, module: ModuleOp, place: torch.device):
        """It keeps `module`, which is an `entry_module`."""
        function = only_function(module)
        inputs = input_names(function)
        constants = take_literals(module, inputs)
        self.inputs = inputs[: len(inputs) - len(constants)]
        self.outputs = output_names(function)
        convention = CallingConvention.by_name(self.inputs, self.outputs)
        trace = standalone_trace(module, replace(convention, constants=constants), place)
        if first_decision(module):
            make_safe(module)
            trace = all_or_nothing(trace)
        self.only_trace = self._trace = trace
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

    owners = _owners_of_parts(module)
    written = assigned_variables(module) - ge.derived_variables(module).keys()
    assigned = sorted({owners.get(name, name) for name in written})
    fallbacks = [
        Fallback(op.operator.data, "it is a ge.library", where(op))
        for op in module.walk()
        if isinstance(op, ge.LibraryOp | task.LibraryCallOp)
        and op.operator.data not in OWN_OPERATORS
        and not op.vendor
    ]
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
    """A copy with no function but `@main`, or the only one, and its callees."""
    verify(module)
    module = module.clone()
    for name, op in ge.declared_variables(module).items():
        if op.tied:  # only the store knows which names share memory
            message = f"a Session ties variables itself, but @{name} is marked `tied`"
            hint = f"write {op.tied} in its place, or run transroad-opt -p merge-tied-variables"
            raise Error(message, where=where(op), hint=hint)
    functions = entry_points(module)
    needed = [op for op in functions if len(functions) == 1 or op.sym_name.data == "main"]
    if not needed:
        raise Error(f"the module has {len(functions)} functions", hint="name one of them @main")
    by_name = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp)}
    for function in needed:
        needed += [by_name[name] for name in dict.fromkeys(callee_names(function))]
    for unused in {*by_name.values()}.difference(needed):
        module.body.block.erase_op(unused)
    return module


def plain_module(module: ModuleOp) -> ModuleOp:
    """An `entry_module` that is as a front end gives it. Only such IR is saved, or loaded."""
    check_plain(module := entry_module(module))
    return module


def check_plain(module: ModuleOp) -> None:
    if op := first_decision(module) or next(
        (x for x in module.ops if isinstance(x, ge.DataOp)), None
    ):
        message = f"a file holds a graph before it is compiled, which this {op.name} is not"
        raise Error(message, where=where(op), hint="save the graph that it was compiled from")
