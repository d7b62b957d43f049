"""Gives symbols other values."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute
from xdsl.rewriter import Rewriter

from transroad.dialects.attributes import RefType, SizesAttr, spec_of, tensor_type
from transroad.dialects.ge.state import symbols
from transroad.support.index import Shape, Size, substitute
from transroad.support.layout import Strides


def substitute_symbols(module: ModuleOp, values: Mapping[str, Size]) -> None:
    """Also erases their declarations. The caller declares any symbol that is in `values`."""

    def sizes(old: Shape) -> Shape:
        return tuple(substitute(size, values) for size in old)

    @cache
    def type_for(old: Attribute) -> Attribute:
        spec = replace(spec_of(old), shape=sizes(spec_of(old).shape))
        if isinstance(spec.layout, Strides):
            spec = replace(spec, layout=Strides(sizes(spec.layout.strides)))
        return RefType(tensor_type(spec)) if isinstance(old, RefType) else tensor_type(spec)

    for name, symbol in symbols(module).items():
        if name in values:
            module.body.block.erase_op(symbol)
    for op in module.walk():
        arguments = [x for region in op.regions for block in region.blocks for x in block.args]
        for value in (*op.results, *arguments):
            if (type := type_for(value.type)) != value.type:
                Rewriter.replace_value_with_new_type(value, type)
        for key, attribute in op.properties.items():
            if isinstance(attribute, SizesAttr):
                op.properties[key] = SizesAttr(sizes(attribute.data))
    for op in module.ops:
        if isinstance(op, func.FuncOp):
            op.update_function_type()
