"""Ops that move elements. Each is a map from the result's index to its source's index."""

from xdsl.dialects.builtin import IntegerAttr, StringAttr, UnitAttr
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, opt_prop_def, prop_def, var_operand_def

from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.ge.elementwise import PureOp
from transroad.dialects.syntax import Number, require
from transroad.support.dtypes import DType, convert
from transroad.support.index import (
    Index,
    Size,
    axes,
    by_axis,
    flatten,
    is_nonnegative,
    is_within,
    substitute,
    unflatten,
    variables,
)


def check_combiner(combiner: StringAttr | None, accumulate: UnitAttr | None) -> None:
    is_known = combiner is None or (accumulate and combiner.data in ("product", "max", "min"))
    require(is_known, 'a combiner follows `accumulate`, and is "product", "max" or "min"')


def integers(sizes: SizesAttr) -> tuple[int, ...]:
    numbers = tuple(size for size in sizes.data if isinstance(size, int))
    require(len(numbers) == len(sizes.data), f"expected plain integers, not {list(sizes.data)}")
    return numbers


class ViewOp(PureOp):
    """A movement op with one source and a map that is known at compile time."""

    source = operand_def()

    def source_index(self, index: Index) -> Index:
        raise NotImplementedError

    def check_shapes(self) -> bool:
        raise NotImplementedError

    def verify_(self) -> None:
        old, new = spec_of(self.source), spec_of(self.result)
        require(old.dtype is new.dtype, f"cannot change the dtype: {old} to {new}")
        require(self.check_shapes(), f"cannot turn {old} into {new}")


class BijectiveViewOp(ViewOp):
    """A view in which each element of the source appears exactly once."""

    def result_index(self, index: Index) -> Index:
        """The inverse of `source_index`."""
        raise NotImplementedError


@irdl_op_definition
class TransdataOp(BijectiveViewOp):
    """The same tensor in another layout."""

    name = "ge.transdata"

    def source_index(self, index: Index) -> Index:
        return index

    def result_index(self, index: Index) -> Index:
        return index

    def check_shapes(self) -> bool:
        return spec_of(self.source).shape == spec_of(self.result).shape


@irdl_op_definition
class ReshapeOp(BijectiveViewOp):
    """The same elements in row-major order, under another shape."""

    name = "ge.reshape"

    def source_index(self, index: Index) -> Index:
        return _reshaped(index, self.result, self.source)

    def result_index(self, index: Index) -> Index:
        return _reshaped(index, self.source, self.result)

    def check_shapes(self) -> bool:
        return spec_of(self.source).numel == spec_of(self.result).numel


def _reshaped(index: Index, old: SSAValue, new: SSAValue) -> Index:
    """Reshape `index`, leaving alone the axes at both ends that do not change."""
    todo = [(i, n) for i, n in zip(index, spec_of(old).shape, strict=True) if n != 1]
    shape = [n for n in spec_of(new).shape if n != 1]
    head: list[Size] = []
    tail: list[Size] = []
    for end, kept in ((0, head), (-1, tail)):
        while todo and shape and todo[end][1] == shape[end]:
            kept.append(todo.pop(end)[0])
            shape.pop(end)
    position = flatten(tuple(i for i, _ in todo), tuple(n for _, n in todo))
    moved = iter([*head, *unflatten(position, tuple(shape)), *reversed(tail)])
    return tuple(0 if n == 1 else next(moved) for n in spec_of(new).shape)


@irdl_op_definition
class TransposeOp(BijectiveViewOp):
    """Axis `a` of the result is axis `axes[a]` of the source."""

    name = "ge.transpose"
    axes = prop_def(SizesAttr)

    @property
    def order(self) -> tuple[int, ...]:
        return integers(self.axes)

    def source_index(self, index: Index) -> Index:
        return tuple(index[self.order.index(axis)] for axis in range(len(index)))

    def result_index(self, index: Index) -> Index:
        return tuple(index[axis] for axis in self.order)

    def check_shapes(self) -> bool:
        shape = spec_of(self.source).shape
        is_order = sorted(self.order) == list(range(len(shape)))
        require(is_order, f"{list(self.order)} is not an order of {len(shape)} axes")
        return self.result_index(shape) == spec_of(self.result).shape


@irdl_op_definition
class BroadcastOp(ViewOp):
    """Repeats axes of size 1 and adds leading ones, as NumPy does."""

    name = "ge.broadcast"

    def source_index(self, index: Index) -> Index:
        shape = spec_of(self.source).shape
        aligned = zip(index[len(index) - len(shape) :], shape, strict=True)
        return tuple(0 if size == 1 else i for i, size in aligned)

    def check_shapes(self) -> bool:
        old, new = spec_of(self.source).shape, spec_of(self.result).shape
        aligned = zip(reversed(old), reversed(new), strict=False)
        return len(old) <= len(new) and all(a in (1, b) for a, b in aligned)


@irdl_op_definition
class SliceOp(ViewOp):
    """On each axis, every `step`th element from `start`. A negative step runs backwards."""

    name = "ge.slice"
    starts = prop_def(SizesAttr)
    steps = prop_def(SizesAttr)

    def source_index(self, index: Index) -> Index:
        spans = zip(self.starts.data, self.steps.data, index, strict=True)
        return tuple(start + step * i for start, step, i in spans)

    def guards(self) -> list[Size]:
        """Sizes that are all non-negative if the slice lies inside its source."""
        old, new = spec_of(self.source).shape, spec_of(self.result).shape
        ends = zip(self.starts.data, self.source_index(tuple(n - 1 for n in new)), strict=True)
        guards: list[Size] = []
        for (first, last), step, size in zip(ends, integers(self.steps), old, strict=True):
            low, high = (first, last) if step > 0 else (last, first)
            guards += [low, size - 1 - high]
        return [] if 0 in new else guards

    def check_shapes(self) -> bool:
        ranks = {len(self.starts.data), len(self.steps.data), spec_of(self.result).rank}
        require(ranks == {spec_of(self.source).rank}, "expected a start and a step for each axis")
        require(0 not in self.steps.data, "a step cannot be 0; broadcast to repeat elements")
        # Margins that depend on symbols are checked when the symbols get their values.
        return not any(is_nonnegative(-1 - guard) for guard in self.guards())


@irdl_op_definition
class ConcatOp(PureOp):
    """The operands end to end along one axis."""

    name = "ge.concat"
    parts = var_operand_def()
    axes = prop_def(SizesAttr)

    @property
    def axis(self) -> int:
        return integers(self.axes)[0]

    def verify_(self) -> None:
        whole, parts = spec_of(self.result), [spec_of(part) for part in self.parts]
        require(len(self.axes.data) == 1 and 0 <= self.axis < whole.rank, "expected one valid axis")
        axis = self.axis
        frames = {(s.dtype, s.rank, s.shape[:axis], s.shape[axis + 1 :]) for s in (whole, *parts)}
        fits = len(frames) == 1 and sum(part.shape[axis] for part in parts) == whole.shape[axis]
        require(parts and fits, f"cannot join {', '.join(map(str, parts))} into {whole}")


@irdl_op_definition
class WindowOp(PureOp):
    """`result[d0, d1, ...] = source[at]`, and `fill` where that lies outside the source.

    It gives the padded, overlapping patches that convolution and pooling work on.
    """

    name = "ge.window"
    source = operand_def()
    at = prop_def(SizesAttr)
    fill = prop_def(Number)

    @property
    def number(self) -> float:
        assert isinstance(self.fill, Number)
        return convert(self.fill.value.data, spec_of(self.result).dtype)

    def verify_(self) -> None:
        old, new = spec_of(self.source), spec_of(self.result)
        require(old.dtype is new.dtype, f"cannot change the dtype: {old} to {new}")
        require(len(self.at.data) == old.rank, f"`at` needs one entry for each axis of {old}")
        require(new.dtype.is_float or isinstance(self.fill, IntegerAttr), "expected an integer")


class IndexedMoveOp(PureOp):
    """In a gather or a scatter, `at` has an entry for each axis of the table that is indexed.

    An entry is an expression of `d0, d1, ...`, or one of `i0, i1, ...`, which stand for the
    elements of the index tensors at `d0, d1, ...`. One outside its axis is an error at run time.
    """

    indices = var_operand_def()
    at = prop_def(SizesAttr)

    @property
    def table(self) -> SSAValue:
        return self.operands[0]

    @property
    def picked(self) -> SSAValue:
        raise NotImplementedError

    @property
    def indexed_axes(self) -> list[int]:
        """For each index tensor, the axis of the table that it picks from."""
        return [self.at.data.index(name) for name in axes(len(self.indices), "i")]

    def guards(self) -> list[Size]:
        """Sizes that are all non-negative if the expressions in `at` stay inside the table."""
        table, picked = spec_of(self.table).shape, spec_of(self.picked).shape
        extents = by_axis(picked)
        guards: list[Size] = []
        for axis, entry in enumerate(self.at.data):
            start = substitute(entry, dict.fromkeys(extents, 0))
            if axis in self.indexed_axes:
                continue
            if str(entry - start) in extents:
                guards += [start, table[axis] - start - extents[str(entry - start)]]
            else:
                require(is_within(entry, table[axis], extents), f"{entry} may leave axis {axis}")
        return [] if 0 in picked else guards

    def verify_(self) -> None:
        table, picked = spec_of(self.table), spec_of(self.picked)
        require(table.dtype is picked.dtype, f"cannot change the dtype: {table} to {picked}")
        require(len(self.at.data) == table.rank, f"`at` needs one entry for each axis of {table}")
        for name, indices in zip(axes(len(self.indices), "i"), self.indices, strict=True):
            spec = spec_of(indices)
            uses = [entry for entry in self.at.data if str(name) in variables(entry)]
            require(uses == [name], f"{name} must stand once in `at`, by itself")
            fits = (spec.dtype, spec.shape) == (DType.int64, picked.shape)
            require(fits, f"indices must be int64{list(picked.shape)}, not {spec}")
        is_outside = any(is_nonnegative(-1 - guard) for guard in self.guards())
        require(not is_outside, f"{picked} reaches outside {table}")


@irdl_op_definition
class GatherOp(IndexedMoveOp):
    """Looks elements up: `result[d0, d1, ...] = source[at]`."""

    name = "ge.gather"
    source = operand_def()

    @property
    def picked(self) -> SSAValue:
        return self.result


@irdl_op_definition
class ScatterOp(IndexedMoveOp):
    """`base`, except that `result[at] = updates[d0, d1, ...]`.

    With `accumulate`, updates are added in any order, or else combined by their `combiner`: the
    `"product"`, `"max"` or `"min"`. Otherwise any of those to one place wins.
    """

    name = "ge.scatter"
    base = operand_def()
    updates = operand_def()
    at = prop_def(SizesAttr)  # repeated, since inherited properties are written last
    accumulate = opt_prop_def(UnitAttr)
    combiner = opt_prop_def(StringAttr)

    @property
    def picked(self) -> SSAValue:
        return self.updates

    def verify_(self) -> None:
        super().verify_()
        old, new = spec_of(self.base), spec_of(self.result)
        require((old.dtype, old.shape) == (new.dtype, new.shape), f"cannot turn {old} into {new}")
        can_add = new.dtype.bits >= 32
        require(can_add or not self.accumulate, f"{new.dtype} cannot accumulate; cast first")
        check_combiner(self.combiner, self.accumulate)
        placed = variables(*self.at.data)
        shape = by_axis(spec_of(self.updates).shape)
        is_placed = self.indices or all(n == 1 or axis in placed for axis, n in shape.items())
        require(is_placed, "`at` must mention each axis of the updates")
