"""Rewrites access to rows of a ref as access to all of it, so that later passes see whole refs.

Rows of a tiled tensor are no run of memory. `resolve-aliases` makes the write touch only the rows.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Ref, Value
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.transforms.analysis.effects import users
from transroad.transforms.driver import apply_patterns


def read_rows(op: ge.ReadOp, build: Builder) -> Value | None:
    """read(rows(ref, start)) -> read(ref)[start:end]"""
    if not isinstance(rows := op.ref.owner, ge.RowsOp):
        return None
    return Ref(build, rows.ref).read().narrow(0, rows.start.data[0], spec_of(op.result).shape[0])


def assign_rows(op: ge.AssignOp, build: Builder) -> list[Value] | None:
    """assign(rows(ref, start), x) -> assign(ref, read(ref) with x scattered into it)"""
    if not isinstance(rows := op.ref.owner, ge.RowsOp):
        return None
    whole = Ref(build, rows.ref)
    whole.assign(whole.read().with_rows(rows.start.data[0], build.wrap(op.value)))
    return []


@dataclass(frozen=True)
class ExpandRows(ModulePass):
    """Turns reads and assigns through `ge.rows` into slices and scatters."""

    name = "expand-rows"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not any(isinstance(inner, ge.RowsOp) for inner in op.walk()):
            return
        apply_patterns(op, [read_rows, assign_rows])
        for rows in (inner for inner in op.walk() if isinstance(inner, ge.RowsOp)):
            for user in (x for x in users(rows.result) if not isinstance(x, ge.RowsOp)):
                raise Error(f"{user.name} cannot take rows of a ref", where=where(user))
