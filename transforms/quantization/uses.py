"""Finds where a graph uses a variable as a weight."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.index import Size, axes, variables
from transroad.transforms.analysis.effects import functions
from transroad.transforms.analysis.weights import Viewed, source_of, under_views


class WeightUse(NamedTuple):
    variable: str
    op: Operation
    position: int
    """Of the operand."""
    viewed: Viewed
    summed: list[Size]
    """The operand's axes that make up a row, in the order in which a kernel reads them."""

    def row_axes(self) -> tuple[tuple[int, ...], int] | None:
        """The variable's axes with those of a row last, and how many those are.

        None if a view mixes the two kinds.
        """
        ranks = {str(axis): rank for rank, axis in enumerate(self.summed)}
        outer, inner = [], []
        for axis, coordinate in enumerate(self.viewed.place):
            if (names := variables(coordinate)).isdisjoint(ranks):
                outer.append(axis)
            elif names <= ranks.keys():
                inner.append((min(ranks[name] for name in names), axis))
            else:
                return None
        order = (*outer, *(axis for _, axis in sorted(inner)))
        return (order, len(inner)) if outer and inner else None


def weight_uses(module: ModuleOp) -> Iterator[WeightUse]:
    """In program order. An optimizer's update, which follows a fence, is no such use."""
    declared = ge.declared_variables(module)
    for function in functions(module):
        is_update = False
        for op in list(function.walk()):
            is_update |= isinstance(op, ge.FenceOp)
            for position, summed in _operands(op):
                if not isinstance(read := source_of(op.operands[position]).owner, ge.ReadOp):
                    continue
                name = ge.variable_of(read.ref)
                viewed = under_views(op.operands[position])
                if name is None or name not in declared or viewed.source is not read.result:
                    continue
                if not (is_update and declared[name].trained):
                    yield WeightUse(name, op, position, viewed, summed)


def _operands(op: Operation) -> list[tuple[int, list[Size]]]:
    """The positions at which `op` may have a weight, with the axes of its rows."""
    match op:
        case ge.MatmulOp(keeps_precision=None):
            *_, rows, columns = axes(spec_of(op.result).rank)
            return [(1, [rows]), (0, [columns])]
        case ge.GatherMatmulOp():
            return [(1, [axes(3)[1]])]
        case ge.ConvolutionOp(keeps_precision=None):
            _, channels, *taps = axes(spec_of(op.filter).rank)
            return [(1, [*taps, channels])]
        case ge.GatherOp() if op.indices:
            names = axes(spec_of(op.source).rank)
            return [(0, [x for axis, x in enumerate(names) if axis not in op.indexed_axes])]
    return []
