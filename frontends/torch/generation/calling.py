"""Puts calls of repeated layers in the place of their placeholders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import RefType
from transroad.dialects.syntax import SymbolNames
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


def call_layers(model: Trace, instances: Sequence[Instance]) -> None:
    module, function = model.module, only_function(model.module)
    block = function.body.block
    inputs: dict[str, SSAValue] = dict(zip(model.convention.inputs, block.args, strict=False))
    stand_ins = [
        x for x in block.ops if isinstance(x, ge.LibraryOp) and x.operator.data == PLACEHOLDER
    ]
    if len(stand_ins) != len(instances):
        raise NotRepeated
    callees = {
        x: _add_callee(module, function, x) for x in dict.fromkeys(x.trace for x in instances)
    }
    for stand_in, instance in zip(stand_ins, instances, strict=True):
        callee, operands = callees[instance.trace], [*stand_in.operands]
        shared = [*zip(instance.trace.convention.inputs, callee.args, strict=True)][len(operands) :]
        operands += [_input_like(inner, inputs, instance.inputs[name]) for name, inner in shared]
        call = ge.LayerCallOp.of(
            operands,
            stand_in.result_types,
            callee=SymbolRefAttr(callee.sym_name),
            replacing=StringAttr(instance.traced_prefix),
            by=StringAttr(instance.prefix),
        )
        type = callee.function_type
        if (call.operand_types, call.result_types) != (type.inputs.data, type.outputs.data):
            raise NotRepeated
        call.location = stand_in.location
        Rewriter.replace_op(stand_in, call)
        _declare(module, function, instance.trace.module, call)
    function.update_function_type()
    if any(ge.unlike_calls(module)):
        raise NotRepeated


def _add_callee(module: ModuleOp, caller: func.FuncOp, layer: Trace) -> func.FuncOp:
    """The caller takes over what it asks of the symbols, since that tells which calls it serves."""
    if layer.assigned:
        raise NotRepeated
    for name, symbol in ge.symbols(layer.module).items():
        if name not in ge.symbols(module):
            module.body.block.insert_op_before(symbol.clone(), caller)
    callee = only_function(layer.module).clone()
    callee.sym_name = StringAttr(SymbolNames(module).free("layer"))
    callee.sym_visibility = StringAttr("private")
    module.body.block.add_op(callee)
    assert caller.body.block.first_op is not None
    guards = [op.clone() for op in callee.body.ops if isinstance(op, ge.RequireOp)]
    caller.body.block.insert_ops_before(guards, caller.body.block.first_op)
    return callee


def _input_like(inner: SSAValue, inputs: dict[str, SSAValue], name: str) -> SSAValue:
    """The model's own trace has not seen that the layer writes to it."""
    if isinstance(inner.type, RefType) and not inputs[name].uses:
        inputs[name] = Rewriter.replace_value_with_new_type(inputs[name], inner.type)
    return inputs[name]


def _declare(module: ModuleOp, caller: func.FuncOp, layer: ModuleOp, call: ge.LayerCallOp) -> None:
    declared = ge.declared_variables(module)
    for name, variable in ge.declared_variables(layer).items():
        if not name.startswith(call.replacing.data):  # it is tied to one outside the layer
            raise NotRepeated
        if (own := call.renamed(name)) not in declared:
            copy = variable.clone()
            copy.sym_name = StringAttr(own)
            module.body.block.insert_op_before(copy, caller)
