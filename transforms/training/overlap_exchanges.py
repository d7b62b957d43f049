"""Lets the exchange of one bucket of gradients go on while the next are computed."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.passes import ModulePass

from transroad.dialects import task


@dataclass(frozen=True)
class OverlapExchanges(ModulePass):
    """Marks each `task.all_reduce` as `overlapped` whose sums are used only after a fence."""

    name = "overlap-exchanges"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for inner in op.walk():
            if isinstance(inner, task.CollectiveOp) and inner.may_overlap:
                inner.overlapped = UnitAttr()
