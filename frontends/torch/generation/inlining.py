"""Puts the IR of repeated layers in the place of their placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import RefType
from transroad.frontends.source import Trace, only_function
from transroad.frontends.torch.generation.repeats import PLACEHOLDER, NotRepeated


@dataclass(frozen=True)
class Instance:
    """One layer, as a trace of another."""

    trace: Trace
    """It takes the placeholder's operands, then some of the model's inputs, and no constants."""
    inputs: Mapping[str, str]
    """The model's names for those inputs."""
    traced_prefix: str
    prefix: str
    """Of its variables' names."""


def inline_layers(model: Trace, instances: Sequence[Instance]) -> None:
    function = only_function(model.module)
    block = function.body.block
    positions = {name: at for at, name in enumerate(model.convention.inputs)}
    calls = [x for x in block.ops if isinstance(x, ge.LibraryOp) and x.operator.data == PLACEHOLDER]
    if len(calls) != len(instances):
        raise NotRepeated
    declared = {*ge.declared_variables(model.module)}
    for call, instance in zip(calls, instances, strict=True):
        body = only_function(instance.trace.module).body.block
        values: dict[SSAValue, SSAValue] = dict(zip(body.args, call.operands, strict=False))
        for name, inner in zip(instance.trace.convention.inputs, body.args, strict=True):
            if inner not in values:
                outer = block.args[positions[instance.inputs[name]]]
                if isinstance(inner.type, RefType) and not outer.uses:
                    outer = Rewriter.replace_value_with_new_type(outer, inner.type)  # type: ignore[assignment]
                values[inner] = outer
        *ops, end = body.ops
        copies = [_renamed(op.clone(values), instance) for op in ops]
        pairs = [*values.items(), (call.results[0], end.operands[0])]
        if any(a.type != b.type for a, b in pairs):
            raise NotRepeated
        Rewriter.replace_op(call, copies, [values[end.operands[0]]])
        _declare(model.module, instance, declared)
    function.update_function_type()


def _own_name(name: str, instance: Instance) -> str:
    rest = name.removeprefix(instance.traced_prefix)
    if rest == name:  # it is tied to a variable outside the layer
        raise NotRepeated
    return instance.prefix + rest


def _renamed(op: Operation, instance: Instance) -> Operation:
    if isinstance(op, ge.RefOp):
        op.variable = SymbolRefAttr(_own_name(op.variable.string_value(), instance))
    return op


def _declare(module: ModuleOp, instance: Instance, declared: set[str]) -> None:
    block, function = module.body.block, only_function(module)
    for name, symbol in ge.symbols(instance.trace.module).items():
        if name not in ge.symbols(module):
            block.insert_op_before(symbol.clone(), function)
    for name, variable in ge.declared_variables(instance.trace.module).items():
        if (own := _own_name(name, instance)) not in declared:
            copy = variable.clone()
            copy.sym_name = StringAttr(own)
            block.insert_op_before(copy, function)
            declared.add(own)
