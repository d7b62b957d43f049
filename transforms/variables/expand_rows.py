"""Rewrites access to rows of a ref as access to all of it, so that later passes see whole refs.

Rows of a tiled tensor are no run of memory. `resolve-aliases` makes the write touch only the rows.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Ref
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.transforms.driver import builder_before, functions, replace_value, users


@dataclass(frozen=True)
class ExpandRows(ModulePass):
    """Turns reads and assigns through `ge.rows` into slices and scatters."""

    name = "expand-rows"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            # Backwards, so that rows of rows have become accesses before their parent's turn.
            for rows in [x for x in reversed(function.body.block.ops) if isinstance(x, ge.RowsOp)]:
                _expand(rows)


def _expand(rows: ge.RowsOp) -> None:
    (start,), count = rows.start.data, spec_of(rows.result).shape[0]
    for access in users(rows.result):
        whole = Ref(builder_before(access), rows.ref)
        if isinstance(access, ge.AssignOp):
            whole.assign(whole.read().with_rows(start, whole.builder.wrap(access.value)))
        elif isinstance(access, ge.ReadOp):
            replace_value(access.result, whole.read().narrow(0, start, count))
        else:
            raise Error(f"{access.name} cannot take rows of a ref", where=where(access))
        Rewriter.erase_op(access)
    Rewriter.erase_op(rows)
