"""Compositions for mixtures of experts, in which each row is multiplied by its expert's matrix."""

from typing import NamedTuple

from xdsl.dialects.builtin import UnitAttr

from transroad.dialects import ge
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import scan, take
from transroad.support.dtypes import DType
from transroad.support.index import Size, axes
from transroad.support.layout import TensorSpec


def gather_matmul(x: Value, matrices: Value, picks: Value, dtype: DType, tf32: bool) -> Value:
    spec = TensorSpec(dtype, (*x.shape[:2], matrices.shape[-1]))
    flag = UnitAttr() if tf32 else None
    return x.builder.emit(ge.GatherMatmulOp, [x, matrices, picks], spec, tf32=flag)


def by_expert(rows: Value, matrices: Value, experts: Value, tf32: bool) -> Value:
    """`rows[i] @ matrices[experts[i]]`"""
    count, depth = rows.shape
    product = gather_matmul(rows.reshape([count, 1, depth]), matrices, experts, rows.dtype, tf32)
    return product.reshape([count, matrices.shape[-1]]).named("experts")


def experts_of_rows(ends: Value, rows: Size) -> Value:
    """For rows in the order of their experts. One after the last end gets the number of experts."""
    places = ends.builder.index([rows, *ends.shape], axes(1)[0])
    return (ends.cast(DType.int64) <= places).cast(DType.int64).sum(1).reshape([rows])


class RowBlocks(NamedTuple):
    """Rows in blocks of one height, each of which belongs to one expert."""

    slots: Value
    """Where each row goes."""
    experts: Value
    """Of each block. Those that are not needed have the last."""
    height: Size

    def filled(self, rows: Value) -> Value:
        """With zeros where there is no row."""
        (count,), width = self.experts.shape, rows.shape[1]
        zeros = rows.builder.full([count * self.height, width], 0, rows.dtype)
        at = [self.slots.reshape([rows.shape[0], 1]), axes(2)[1]]
        return zeros.scatter(rows, at).reshape([count, self.height, width])

    def emptied(self, blocks: Value) -> Value:
        count, height, width = blocks.shape
        return take(blocks.reshape([count * height, width]), 0, self.slots)


def into_blocks(experts: Value, total: Size, height: Size, count: Size) -> RowBlocks:
    """A counting sort. Each of `experts` is below `total`, and `count` blocks must be enough."""
    build, (rows,), (first,) = experts.builder, experts.shape, axes(1)
    is_own = build.index([total, rows], first).eq(experts).cast(DType.int32)
    ranks = scan(is_own, ge.SumOp, 1).gather([rows], [experts, first]).cast(DType.int64) - 1
    needed = (is_own.sum(1).reshape([total]).cast(DType.int64) + (height - 1)) / height
    ends = scan(needed, ge.SumOp, 0)
    owners = experts_of_rows(ends, count).map(ge.MinimumOp, total - 1)
    return RowBlocks(take(ends - needed, 0, experts) * height + ranks, owners, height)


def outer_sums(x: Value, y: Value, experts: Value, total: Size, tf32: bool) -> Value:
    """For each expert, `x.T @ y` over its rows: the gradient of its matrix."""
    blocks = into_blocks(experts, total, x.shape[0] // total + 1, 2 * total - 1)
    products = blocks.filled(x).T.matmul(blocks.filled(y), DType.float32, tf32)
    zeros = x.builder.full([total, *products.shape[1:]], 0, DType.float32)
    at = [blocks.experts.reshape([*blocks.experts.shape, 1, 1]), *axes(3)[1:]]
    return zeros.scatter(products, at, accumulate=True).cast(x.dtype)
