"""Puts a trace's names and data into its IR, and takes them out again."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import RefType, spec_of, tensor_type
from transroad.dialects.ge.graph import name_attributes
from transroad.dialects.syntax import where
from transroad.frontends.source import Trace, only_function
from transroad.support.dtypes import as_dtype
from transroad.support.errors import Error
from transroad.support.index import evaluate, variables
from transroad.support.layout import TensorSpec


def self_contained(trace: Trace) -> ModuleOp:
    """A copy of a standalone trace's IR, with the names of inputs and results, and its constants.

    An input on whose value the trace is specialised becomes a constant too.
    """
    module, convention = trace.module.clone(), trace.convention
    function, names = only_function(module), convention.inputs
    literals = dict(convention.fixed)
    for number, constant in enumerate(convention.constants):
        name = f"constant{number}"
        while name in names:
            name += "_"
        names.append(name)
        literals[name] = constant
    block = function.body.block
    for name, argument in [*zip(names, block.args, strict=True)]:
        if name in literals:
            last = block.insert_arg(argument.type, len(block.args))
            last.name_hint = argument.name_hint
            argument.replace_all_uses_with(last)
            block.erase_arg(argument)
            literal = ge.LiteralOp.of(input=StringAttr(name), **_properties(literals[name]))
            Rewriter.insert_op(literal, InsertPoint.before(function))
    function.update_function_type()
    function.arg_attrs = name_attributes(sorted(names, key=literals.__contains__))
    function.res_attrs = name_attributes(convention.outputs)
    return module


def add_initializers(module: ModuleOp, values: Mapping[str, Tensor | None]) -> None:
    """None stands for zeros."""
    for name, variable in ge.declared_variables(module).items():
        if name in values:
            value, type = values[name], tensor_type(spec_of(variable.type).laid_out(None))
            properties = {"type": type} if value is None else _properties(value)
            initializer = ge.InitializerOp.of(variable=SymbolRefAttr(name), **properties)
            Rewriter.insert_op(initializer, InsertPoint.after(variable))


def take_initializers(module: ModuleOp) -> dict[str, Tensor]:
    ops = [op for op in module.ops if isinstance(op, ge.InitializerOp)]
    return {op.variable_name: _take(op) for op in ops}


def take_literals(module: ModuleOp, inputs: Sequence[str]) -> list[Tensor]:
    """The values of the function's last inputs."""
    arguments = dict(zip(inputs, only_function(module).args, strict=True))
    ops = [op for op in module.ops if isinstance(op, ge.LiteralOp)]
    last, values = inputs[len(inputs) - len(ops) :], {}
    for op in ops:
        name = op.input.data
        if name not in last or name in values or isinstance(arguments[name].type, RefType):
            hint = f"give one to each of the last inputs, if it is only read; they are {[*inputs]}"
            raise Error(f"{name!r} cannot have this ge.literal", where=where(op), hint=hint)
        given, taken = spec_of(op.type), spec_of(arguments[name]).laid_out(None)
        if given != taken and not variables(*taken.shape):
            raise Error(f"this ge.literal is {given}, but its input is {taken}", where=where(op))
        values[name] = _take(op)
    return [values[name] for name in last]


def _properties(tensor: Tensor) -> dict[str, Attribute]:
    plain = tensor.detach().cpu().contiguous()
    properties: dict[str, Attribute] = {
        "type": tensor_type(TensorSpec(as_dtype(plain.dtype), tuple(plain.shape)))
    }
    if plain.numel() and (bytes := plain.flatten().view(torch.uint8)).any():
        properties["elements"] = ge.ElementsAttr(bytes.numpy().tobytes())
    return properties


def _take(op: ge.DataOp) -> Tensor:
    spec = spec_of(op.type)
    dtype, shape = getattr(torch, spec.dtype.name), [evaluate(n, {}) for n in spec.shape]
    Rewriter.erase_op(op)
    if op.elements is None or not op.elements.data:
        return torch.zeros(shape, dtype=dtype)
    return torch.frombuffer(bytearray(op.elements.data), dtype=dtype).view(shape)
