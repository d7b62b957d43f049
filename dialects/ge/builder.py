"""Builds ge ops with Python's operators. Shapes broadcast as in NumPy; dtypes never convert."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Integral, Real
from typing import NoReturn, Self, TypeAlias, TypeVar

from xdsl import builder as xdsl_builder
from xdsl.dialects.builtin import LocationAttr, StringAttr, UnitAttr, UnknownLoc
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from transroad.dialects import ge
from transroad.dialects.attributes import RefType, SizesAttr, spec_of, tensor_type
from transroad.dialects.syntax import STREAM, CompactOp, number, set_hint, stream_label, where
from transroad.support.dtypes import DType, as_dtype, convert
from transroad.support.errors import Error
from transroad.support.formats import named_tiling
from transroad.support.index import Expr, Shape, Size, axes, product
from transroad.support.layout import Layout, Strides, TensorSpec
from transroad.support.road import Road
from transroad.support.utils.lazy import cached_property

Operand: TypeAlias = "Value | float | Expr"
OpT = TypeVar("OpT", bound=Operation)


def broadcast_shape(*shapes: Shape) -> Shape:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in columns)[::-1]


def checked(value: object) -> Value:
    if not isinstance(value, Value):
        hint = "take its contents with read()" if isinstance(value, Ref) else None
        hint = hint or "make one with the builder's input, variable or full"
        raise Error(f"expected a value of the graph, not {type(value).__name__}", hint=hint)
    return value


def is_number(operand: Operand, number: float) -> bool:
    """`==` would compare a value's elements."""
    return not isinstance(operand, Value) and operand == number


def _listed(first: Sequence[Size] | Size, more: Sequence[Size]) -> Shape:
    sizes = (*first, *more) if isinstance(first, Iterable) else (first, *more)
    if not all(isinstance(size, int | Expr | Integral) for size in sizes):
        raise Error(f"{list(sizes)} is not a shape", hint="list whole numbers and symbols")
    return sizes


def _indexing(shape: Sequence[Size], at: Sequence[Size | Value]) -> tuple[list[Value], SizesAttr]:
    tensors = [x.cast(DType.int64).broadcast(shape) for x in at if isinstance(x, Value)]
    names = iter(axes(len(tensors), "i"))
    return tensors, SizesAttr(tuple(next(names) if isinstance(x, Value) else x for x in at))


class Builder:
    """Inserts ops at one point, each verified and marked with the current `location`."""

    def __init__(self, point: xdsl_builder.Builder, location: LocationAttr | None = None):
        self.point = point
        self.location = location or UnknownLoc()
        self.label: str | None = None

    @classmethod
    def like(cls, op: Operation, point: xdsl_builder.Builder) -> Self:
        """What it builds has the location and the stream label of `op`."""
        builder = cls(point, op.location)
        builder.label = stream_label(op)
        return builder

    @contextmanager
    def on_stream(self, label: str) -> Iterator[None]:
        """Ops that are built meanwhile run on the stream with this label."""
        outer, self.label = self.label, label
        try:
            yield
        finally:
            self.label = outer

    def insert(self, op: OpT) -> OpT:
        op.location = self.location
        if self.label is not None:
            op.attributes[STREAM] = StringAttr(self.label)
        try:
            op.verify_()
        except VerifyException as error:
            op.drop_all_references()
            raise Error(f"{op.name}: {error}", where=where(op)) from None
        return self.point.insert(op)

    def wrap(self, value: SSAValue) -> Value:
        """An SSA value of the IR as a `Value`."""
        return Value(self, value)

    def emit(
        self,
        kind: type[CompactOp],
        operands: Sequence[Value],
        spec: TensorSpec,
        **properties: Attribute | None,
    ) -> Value:
        """Any op that has one result, such as a plugin's. `spec` is that result's."""
        op = kind.of([operand.ssa for operand in operands], [tensor_type(spec)], **properties)
        return self.wrap(self.insert(op).results[0])

    def full(self, shape: Sequence[Size], value: float | Expr, dtype: object) -> Value:
        """A tensor filled with a number, or with an expression of symbols."""
        dtype = as_dtype(dtype)
        if isinstance(value, Expr):
            return self.index(shape, value).cast(dtype)
        spec = TensorSpec(dtype, tuple(shape))
        return self.emit(ge.ConstantOp, [], spec, value=number(convert(value, dtype)))

    def index(self, shape: Sequence[Size], expression: Size) -> Value:
        """An int64 tensor whose element at `(d0, d1, ...)` is `expression`."""
        spec = TensorSpec(DType.int64, tuple(shape))
        return self.emit(ge.IndexOp, [], spec, value=SizesAttr((expression,)))

    def apply(self, kind: type[ge.ElementwiseOp], *operands: Operand) -> Value:
        """An elementwise op. A number takes the dtype of the last tensor."""
        tensors = [checked(x) for x in operands if not isinstance(x, (Real, Expr))]
        shape, dtype = broadcast_shape(*(t.shape for t in tensors)), tensors[-1].dtype
        values = [
            x.broadcast(shape) if isinstance(x, Value) else self.full(shape, x, dtype)
            for x in operands
        ]
        result = DType.bool if issubclass(kind, ge.CompareOp) else dtype
        return self.emit(kind, values, TensorSpec(result, shape))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        """The parts end to end along `axis`."""
        if not [*map(checked, parts)]:
            raise Error("there is nothing to concatenate", hint="give at least one value")
        shape = list(parts[0].shape)
        axis = parts[0].axis(axis)
        shape[axis] = sum(part.shape[axis] for part in parts)
        spec = TensorSpec(parts[0].dtype, tuple(shape))
        return self.emit(ge.ConcatOp, parts, spec, axes=SizesAttr((axis,)))

    def attention(
        self, query: Value, key: Value, value: Value, bias: Value | None, scale: float, causal: bool
    ) -> tuple[Value, Value]:
        """Gives the result of `ge.attention`, and each row's log-sum-exp."""
        rows = query.shape[:-1]
        operands = [
            query,
            key,
            value,
            *([bias.broadcast((*rows, key.shape[-2]))] if bias is not None else []),
        ]
        specs = TensorSpec(query.dtype, (*rows, value.shape[-1])), TensorSpec(DType.float32, rows)
        op = ge.AttentionOp.of(
            [operand.ssa for operand in operands],
            [tensor_type(spec) for spec in specs],
            scale=number(float(scale)),
            causal=UnitAttr() if causal else None,
        )
        result, log_sum_exp = map(self.wrap, self.insert(op).results)
        return result, log_sum_exp


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph that is being built.

    It has the operators `+ - * / @ & | ^ ~ < <= > >= == !=`, and `abs`.
    """

    builder: Builder
    ssa: SSAValue

    __array_ufunc__ = None  # so that NumPy's numbers leave `number == value` to this class

    @cached_property
    def spec(self) -> TensorSpec:
        return spec_of(self.ssa)

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def rank(self) -> int:
        return self.spec.rank

    def axis(self, axis: int) -> int:
        """An axis that may count from the end. A scalar passes as having one axis."""
        rank = max(self.rank, 1)
        if not -rank <= axis < rank:
            raise Error(f"{self.spec} has no axis {axis}")
        return axis % rank

    def named(self, name: str | None) -> Value:
        """Names this value in printed IR, and the kernel that computes it."""
        set_hint(self.ssa, name)
        return self

    def _moved(
        self, kind: type[CompactOp], shape: Sequence[Size], **sizes: Sequence[Size]
    ) -> Value:
        properties = {name: SizesAttr(tuple(values)) for name, values in sizes.items()}
        return self.builder.emit(kind, [self], TensorSpec(self.dtype, tuple(shape)), **properties)

    def cast(self, dtype: object) -> Value:
        """To a dtype such as `torch.float16`."""
        dtype = as_dtype(dtype)
        if dtype is self.dtype:
            return self
        return self.builder.emit(ge.CastOp, [self], TensorSpec(dtype, self.shape))

    def random(self) -> Value:
        """A uniform float32 for each of these int64 counters."""
        return self.builder.emit(ge.RandomOp, [self], TensorSpec(DType.float32, self.shape))

    def transdata(self, layout: Layout | str) -> Value:
        """The same tensor in another layout, such as "NHWC". None is row-major."""
        if isinstance(layout, str):
            layout = named_tiling(layout, self.rank, self.dtype)
        spec = self.spec.laid_out(layout)
        return self if spec == self.spec else self.builder.emit(ge.TransdataOp, [self], spec)

    def reshape(self, shape: Sequence[Size] | Size, *more: Size) -> Value:
        """As in `reshape(24)`, `reshape(4, 6)` or `reshape([4, -1])`, where -1 is what is left."""
        sizes = _listed(shape, more)
        if -1 in sizes and (known := product(n for n in sizes if n != -1)) != 0:
            at = sizes.index(-1)
            sizes = (*sizes[:at], self.spec.numel // known, *sizes[at + 1 :])
        return self if sizes == self.shape else self._moved(ge.ReshapeOp, sizes)

    def broadcast(self, shape: Sequence[Size] | Size, *more: Size) -> Value:
        """Repeated along new leading axes, and along those of size 1."""
        sizes = _listed(shape, more)
        return self if sizes == self.shape else self._moved(ge.BroadcastOp, sizes)

    def transpose(self, order: Sequence[int]) -> Value:
        """Axis `i` of the result is axis `order[i]` of this one."""
        if not isinstance(order, Sequence):
            raise Error(f"{order!r} is no order of axes", hint="list them all, as in [1, 0]")
        order, shape = [self.axis(axis) for axis in order], self.shape
        if order == list(range(self.rank)):
            return self
        return self._moved(ge.TransposeOp, [shape[axis] for axis in order], axes=order)

    @property
    def T(self) -> Value:
        """The last two axes swapped."""
        return self.transpose([*range(self.rank - 2), -1, -2])

    def slice(self, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[int]) -> Value:
        return self._moved(ge.SliceOp, shape, starts=starts, steps=steps)

    def narrow(self, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        """`length` elements along `axis`, from `start` on."""
        axis = self.axis(axis)
        starts: list[Size] = [0] * self.rank
        shape, steps = list(self.shape), [1] * self.rank
        starts[axis], shape[axis], steps[axis] = start, length, step
        return self.slice(starts, shape, steps)

    def gather(self, shape: Sequence[Size], at: Sequence[Size | Value]) -> Value:
        """`result[d0, d1, ...] = self[at]`, where a tensor in `at` is read at that same index."""
        tensors, entries = _indexing(shape, at)
        spec = TensorSpec(self.dtype, tuple(shape))
        return self.builder.emit(ge.GatherOp, [self, *tensors], spec, at=entries)

    def scatter(
        self, updates: Value, at: Sequence[Size | Value], accumulate: bool | str = False
    ) -> Value:
        """This tensor, except that `result[at] = updates[d0, d1, ...]`, or `+=`.

        `accumulate` may also be "product", "max" or "min".
        """
        tensors, entries = _indexing(checked(updates).shape, at)
        spec = self.spec.laid_out(None) if isinstance(self.spec.layout, Strides) else self.spec
        return self.builder.emit(
            ge.ScatterOp,
            [self, updates, *tensors],
            spec,
            at=entries,
            accumulate=UnitAttr() if accumulate else None,
            combiner=StringAttr(accumulate) if isinstance(accumulate, str) else None,
        )

    def window(self, shape: Sequence[Size], at: Sequence[Size], fill: float = 0) -> Value:
        """`result[d0, d1, ...] = self[at]`, or `fill` where there is no such element."""
        spec, outside = TensorSpec(self.dtype, tuple(shape)), number(convert(fill, self.dtype))
        return self.builder.emit(ge.WindowOp, [self], spec, at=SizesAttr(tuple(at)), fill=outside)

    def with_rows(self, start: Size, rows: Value) -> Value:
        first, *others = axes(self.rank)
        return self.scatter(rows, [first + start, *others])

    def along(self, road: Road) -> Value:
        """From the form at the start of `road` to that at its end."""
        value = self
        for step in road:
            if step.op == "transdata":
                value = value.transdata(step.result.layout)
            else:
                value = (
                    value.transpose(step.order) if step.order else value.reshape(step.result.shape)
                )
        return value

    def back_along(self, road: Road, declared: TensorSpec) -> Value:
        """The other way, with the declared shape but in whatever layout that leaves."""
        value = self
        for old, step in reversed(
            [*zip((declared, *(x.result for x in road)), road, strict=False)]
        ):
            if step.op == "transpose":
                value = value.transpose([step.order.index(axis) for axis in range(value.rank)])
            else:
                value = value.reshape(old.shape)
        return value

    def reduce(self, kind: type[ge.ReduceOp], over: Sequence[int] | int | None = None) -> Value:
        """The reduced axes stay, with size 1."""
        over = range(self.rank) if over is None else [over] if isinstance(over, int) else over
        reduced = sorted({self.axis(axis) for axis in over})
        if not reduced or not self.rank:
            return self
        shape = [1 if axis in reduced else size for axis, size in enumerate(self.shape)]
        return self._moved(kind, shape, axes=reduced)

    def sum(self, over: Sequence[int] | int | None = None) -> Value:
        """Over these axes, or all. They stay, with size 1, as they do in `max` and `min`."""
        return self.reduce(ge.SumOp, over)

    def max(self, over: Sequence[int] | int | None = None) -> Value:
        return self.reduce(ge.MaxOp, over)

    def min(self, over: Sequence[int] | int | None = None) -> Value:
        return self.reduce(ge.MinOp, over)

    def matmul(self, other: Value, dtype: object = None, tf32: bool = False) -> Value:
        """`self @ other`, rounded to `dtype`. With `tf32`, a GPU may round its operands."""
        if min(self.rank, checked(other).rank) < 2:
            raise Error(f"cannot multiply {self.spec} by {other.spec}", hint="reshape to matrices")
        batch = broadcast_shape(self.shape[:-2], other.shape[:-2])
        operands = [x.broadcast((*batch, *x.shape[-2:])) for x in (self, other)]
        dtype = as_dtype(dtype or (DType.int32 if self.dtype is DType.int8 else self.dtype))
        spec = TensorSpec(dtype, (*batch, self.shape[-2], other.shape[-1]))
        return self.builder.emit(ge.MatmulOp, operands, spec, tf32=UnitAttr() if tf32 else None)

    def map(self, kind: type[ge.ElementwiseOp], *others: Operand) -> Value:
        """Applies any elementwise op, as in `x.map(ge.ExpOp)`."""
        return self.builder.apply(kind, self, *others)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """`if_true` where this bool tensor holds, and `if_false` elsewhere."""
        if not any(isinstance(x, Value | bool) for x in (if_true, if_false)):
            raise Error("two numbers decide no dtype", hint="make one a value, with full")
        return self.map(ge.SelectOp, if_true, if_false)

    def eq(self, other: Operand) -> Value:
        return self.map(ge.EqOp, other)

    def ne(self, other: Operand) -> Value:
        return self.map(ge.NeOp, other)

    def __matmul__(self, other: Value) -> Value:
        return self.matmul(other)

    def __neg__(self) -> Value:
        return self.map(ge.NegOp)

    def __abs__(self) -> Value:
        return self.map(ge.AbsOp)

    def __invert__(self) -> Value:
        return self.map(ge.XorOp, -1)

    def __add__(self, other: Operand) -> Value:
        return self.map(ge.AddOp, other)

    def __sub__(self, other: Operand) -> Value:
        return self.map(ge.SubOp, other)

    def __mul__(self, other: Operand) -> Value:
        return self.map(ge.MulOp, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.map(ge.DivOp, other)

    def __and__(self, other: Operand) -> Value:
        return self.map(ge.AndOp, other)

    def __or__(self, other: Operand) -> Value:
        return self.map(ge.OrOp, other)

    def __xor__(self, other: Operand) -> Value:
        return self.map(ge.XorOp, other)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return self.eq(other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return self.ne(other)

    def __hash__(self) -> int:
        """By identity, as a tensor's is."""
        return id(self)

    def __bool__(self) -> NoReturn:
        hint = "choose with select(), join conditions with & and |, and compare objects with `is`"
        raise Error("a value is neither true nor false while its graph is built", hint=hint)

    def __lt__(self, other: Operand) -> Value:
        return self.map(ge.LtOp, other)

    def __le__(self, other: Operand) -> Value:
        return self.map(ge.LeOp, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.apply(ge.LtOp, other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.apply(ge.LeOp, other, self)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.apply(ge.SubOp, other, self)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.apply(ge.DivOp, other, self)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__


@dataclass(frozen=True, eq=False)
class Ref:
    """Storage: a variable, or an input that the graph mutates. `ref[2:5]` is some of its rows."""

    builder: Builder
    ssa: SSAValue

    @property
    def spec(self) -> TensorSpec:
        return spec_of(self.ssa)

    def rows(self, start: Size, count: Size) -> Ref:
        type = RefType(tensor_type(TensorSpec(self.spec.dtype, (count, *self.spec.shape[1:]))))
        op = ge.RowsOp.of([self.ssa], [type], start=SizesAttr((start,)))
        return Ref(self.builder, self.builder.insert(op).result)

    def __getitem__(self, rows: slice) -> Ref:
        """`ref[2:5]`. The ends may be symbolic, and count from the end if negative."""
        if not isinstance(rows, slice) or rows.step not in (None, 1) or not self.spec.shape:
            raise Error(
                f"cannot take [{rows}] of a ref to {self.spec}", hint="write ref[start:end]"
            )
        total = self.spec.shape[0]
        start, end = (
            default if x is None else x + total if isinstance(x, int) and x < 0 else x
            for x, default in ((rows.start, 0), (rows.stop, total))
        )
        return self.rows(start, end - start)

    def __eq__(self, other: object) -> NoReturn:
        raise Error("a ref cannot be compared", hint="take its contents with read()")

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> NoReturn:
        raise Error("a ref is neither true nor false", hint="take its contents with read()")

    def read(self) -> Value:
        """Its contents at this point of the program."""
        return self.builder.emit(ge.ReadOp, [Value(self.builder, self.ssa)], spec_of(self.ssa))

    def assign(self, value: Value) -> None:
        """Overwrites its contents."""
        self.builder.insert(ge.AssignOp.of([self.ssa, checked(value).ssa]))
