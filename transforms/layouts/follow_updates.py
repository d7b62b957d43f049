"""Lays gradients out as the variables that they update, once those have their roads."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.support.layout import Strides
from transroad.transforms.analysis.effects import users
from transroad.transforms.driver import has_fixed_layout, retype


@dataclass(frozen=True)
class FollowUpdates(ModulePass):
    """Gives the elementwise work that leads to an assign the layout of what is assigned.

    An update then reads its gradient front to back, and transposes nothing. Only GPUs ask for it.
    """

    name = "follow-updates"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        seen: set[Operation] = set()
        for assign in [x for x in op.walk() if isinstance(x, ge.AssignOp)]:
            stored = spec_of(assign.value)
            if stored.is_tiled or isinstance(stored.layout, Strides):
                continue
            todo = [assign.value.owner]
            while todo:
                if not isinstance(inner := todo.pop(), ge.ElementwiseOp) or inner in seen:
                    continue
                seen.add(inner)
                todo += (operand.owner for operand in inner.operands)
                # Any other user may have been given the layout that it reads fastest.
                is_free = all(isinstance(x, ge.ElementwiseOp) for x in users(inner.result))
                spec = spec_of(inner.result).laid_out(stored.layout)
                if is_free and spec != spec_of(inner.result) and not has_fixed_layout(inner.result):
                    retype(inner.result, spec)
