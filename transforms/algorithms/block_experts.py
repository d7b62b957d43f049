"""Lets the rows of one expert share a pass over its matrix."""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.experts import gather_matmul, into_blocks
from transroad.support.index import evaluate
from transroad.transforms.driver import apply_patterns_once

HEIGHTS = (4, 8, 16, 24, 32, 48, 64, 96, 128)
FETCH_ROWS = 12
"""To fetch a matrix takes as long as to multiply so many rows by it."""


@dataclass(frozen=True)
class BlockExperts(ModulePass):
    """Sorts the single rows of a `ge.gather_matmul` into blocks, if there are many for each matrix.

    An expert's last block is padded, so the height weighs that against fetching matrices again.
    """

    name = "block-experts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_patterns_once(op, [_Blocker(ge.size_hints(op)).block])


@dataclass(frozen=True)
class _Blocker:
    size_hints: Mapping[str, int]

    def block(self, op: ge.GatherMatmulOp, build: Builder) -> Value | None:
        x, matrices, picks = map(build.wrap, op.operands)
        (rows, height, depth), total, result = x.shape, matrices.shape[0], spec_of(op.result)
        best = _best_height(*(evaluate(n, self.size_hints) for n in (rows, total)))
        if height != 1 or best == 1:
            return None
        picks = picks.map(ge.MaximumOp, 0).map(ge.MinimumOp, total - 1)
        blocks = into_blocks(picks, total, best, (rows + total * (best - 1)) // best)
        filled = blocks.filled(x.reshape([rows, depth]))
        product = gather_matmul(filled, matrices, blocks.experts, result.dtype, op.tf32 is not None)
        return blocks.emptied(product).reshape(result.shape)


def _best_height(rows: int, experts: int) -> int:
    def cost(height: int) -> int:
        return (rows + experts * (height - 1)) // height * (height + FETCH_ROWS)

    return min((1, *HEIGHTS), key=cost) if rows > experts else 1
