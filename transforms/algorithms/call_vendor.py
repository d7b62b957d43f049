"""Gives large plain products to the vendor's library, which PyTorch calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Value
from transroad.support.dtypes import DType
from transroad.support.index import Shape, evaluate
from transroad.support.layout import Strides, TensorSpec
from transroad.support.library_call import Argument, LibraryCall, Reference
from transroad.support.target import ALIGNMENT
from transroad.transforms.analysis.effects import functions, is_computed, users
from transroad.transforms.driver import builder_before, remove_dead_ops, replace_value


@dataclass(frozen=True)
class CallVendor(ModulePass):
    """Makes each large matmul that has no prologue, and no epilogue but a bias, a `ge.library`.

    It leaves those in full float32, whose precision a library would take from a global switch,
    those with unaligned rows, and those that could fail after a write.
    """

    name = "call-vendor"
    least_flops: int = 1 << 36
    """At the least sizes that the symbols allow. A call ends a segment, so only a product that
    takes a hundred microseconds or so can gain. That is an estimate."""
    least_side: int = 512
    """A thinner product is bound by memory, and the library has no edge there."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        call_vendor(op, self.large_products(op).__contains__)

    def large_products(self, module: ModuleOp) -> set[ge.MatmulOp]:
        least = {name: op.limits[0] for name, op in ge.symbols(module).items()}
        return {op for op in replaceable_products(module) if self._is_large(op, least)}

    def _is_large(self, op: ge.MatmulOp, sizes: Mapping[str, int]) -> bool:
        sides = *spec_of(op.lhs).shape, spec_of(op.rhs).shape[1]
        try:
            m, k, n = (evaluate(side, sizes) for side in sides)
        except ZeroDivisionError:
            return False
        return min(m, k, n) >= self.least_side and 2 * m * k * n >= self.least_flops


def call_vendor(module: ModuleOp, gains: Callable[[ge.MatmulOp], bool]) -> None:
    changed = False
    for op in replaceable_products(module):
        changed |= _replace(op, gains)
    if changed:
        remove_dead_ops(module)


def replaceable_products(module: ModuleOp) -> list[ge.MatmulOp]:
    """Those of two matrices that come before every write, since a library call allocates."""
    ops = [op for function in functions(module) for op in function.body.block.ops]
    if any(isinstance(op, ge.AssignOp) for op in module.walk()):
        ops = [op for function in functions(module) for op in _fenced(function.body.block.ops)]
    return [op for op in ops if isinstance(op, ge.MatmulOp) and spec_of(op.result).rank == 2]


def _fenced(ops: Iterable[Operation]) -> list[Operation]:
    ops = list(ops)
    early = [*takewhile(lambda op: not isinstance(op, ge.FenceOp), ops)]
    writes = any(isinstance(x, ge.AssignOp) for op in early for x in op.walk())
    return [] if writes or len(early) == len(ops) else early


def vendor_call(
    build: Builder, operator: str, operands: Sequence[SSAValue], spec: TensorSpec, *more: Argument
) -> Value:
    tensors = [Reference("tensor", position) for position in range(len(operands))]
    return build.emit(
        ge.LibraryOp,
        [*map(build.wrap, operands)],
        spec,
        operator=StringAttr(f"aten.{operator}.default"),
        arguments=StringAttr(LibraryCall([*tensors, *more]).to_json()),
        vendor=UnitAttr(),
    )


class _StoredMatrix(NamedTuple):
    """A tensor in memory, with all its axes but the last as rows."""

    tensor: SSAValue
    is_transposed: bool

    @property
    def rows(self) -> Shape:
        return spec_of(self.tensor).shape[:-1]


def _matrix(value: SSAValue) -> _StoredMatrix | None:
    """None if a kernel would have to write it out first."""
    is_transposed = False
    if isinstance(op := value.owner, ge.TransposeOp) and op.order == (1, 0):
        value, is_transposed = op.source, True
    columns = spec_of(value).shape[-1]
    if isinstance(op := value.owner, ge.ReshapeOp):
        value = op.source
    spec, owner = spec_of(value), value.owner
    is_loaded = isinstance(owner, ge.ElementwiseOp | ge.MatrixOp | ge.ReduceOp | ge.GatherOp)
    if isinstance(owner, ge.CastOp) and owner.dtype.bits < spec.dtype.bits:
        return None
    if is_computed(owner) and not is_loaded:
        return None
    if spec.rank < 2 or spec.shape[-1] != columns or spec.is_tiled:
        return None
    if isinstance(spec.layout, Strides) or (spec.layout is not None and spec.rank > 2):
        return None
    pitches = [x * spec.dtype.itemsize for x in spec.strides if x != 1]
    return _StoredMatrix(value, is_transposed) if all(x % ALIGNMENT == 0 for x in pitches) else None


def _replace(op: ge.MatmulOp, gains: Callable[[ge.MatmulOp], bool]) -> bool:
    dtype, columns = spec_of(op.lhs).dtype, spec_of(op.result).shape[1]
    if not dtype.is_float or (dtype is DType.float32 and not op.tf32):
        return False
    x, w = _matrix(op.lhs), _matrix(op.rhs)
    result, bias = _with_bias(op, dtype)
    if not x or not w or spec_of(result).dtype is not dtype:
        return False
    if columns * dtype.itemsize % ALIGNMENT != 0:
        return False
    operands, rows = [x.tensor, w.tensor], x.rows
    more: list[Argument] = []
    if x.is_transposed:  # a weight's gradient
        if bias or w.is_transposed or x.rows != w.rows:
            return False
        operator, rows = "tensordot", spec_of(x.tensor).shape[-1:]
        more = [[*range(len(x.rows))], [*range(len(x.rows))]]
    elif len(w.rows) > 1 or (bias and not w.is_transposed and len(rows) > 1):
        return False
    elif w.is_transposed:
        operator, operands = "linear", [*operands, *filter(None, [bias])]
    else:
        operator, operands = ("addmm", [bias, *operands]) if bias else ("matmul", operands)
    spec = TensorSpec(dtype, (*rows, columns))
    only = _only_user(result)
    result = only.result if isinstance(only, ge.ReshapeOp) else result
    if _has_epilogue(result, is_stored=spec_of(result) == spec) or not gains(op):
        return False
    assert isinstance(result.owner, Operation)
    build = builder_before(result.owner)
    called = vendor_call(build, operator, operands, spec, *more)
    replace_value(result, called.reshape(spec_of(result).shape))
    return True


def _only_user(value: SSAValue) -> Operation | None:
    return users(value)[0] if value.has_one_use() else None


def _with_bias(op: ge.MatmulOp, dtype: DType) -> tuple[SSAValue, SSAValue | None]:
    """The product after the addition of a bias and the rounding to `dtype`, and that bias."""
    result: SSAValue = op.result
    bias = None
    if isinstance(add := _only_user(result), ge.AddOp):
        other = add.rhs if add.lhs is result else add.lhs
        while isinstance(other.owner, ge.BroadcastOp | ge.ReshapeOp) or _widens(other.owner):
            if spec_of(other).shape[-1:] != spec_of(op.result).shape[-1:]:
                break
            assert isinstance(other.owner, Operation)
            other = other.owner.operands[0]
        if spec_of(other) == TensorSpec(dtype, spec_of(op.result).shape[1:]):
            result, bias = add.result, other
    if isinstance(cast := _only_user(result), ge.CastOp) and spec_of(result).dtype is not dtype:
        result = cast.result
    return result, bias


def _widens(op: object) -> bool:
    return isinstance(op, ge.CastOp) and spec_of(op.result).dtype is DType.float32


def _has_epilogue(value: SSAValue, is_stored: bool) -> bool:
    """Whether our kernel would do more with it, if only to store it in another form."""
    found = [*_consumers(value, is_stored)]
    if any(not is_computed(op) and not in_place for op, in_place in found):
        return True
    is_reduced = any(isinstance(op, ge.ReduceOp) for op, _ in found)  # so it is stored anyway
    return not is_reduced and any(isinstance(op, ge.ElementwiseOp) for op, _ in found)


def _consumers(value: SSAValue, is_stored: bool) -> Iterator[tuple[Operation, bool]]:
    """Its users beyond views, each with whether it gets the library's result as that is stored."""
    for op in users(value):
        if isinstance(op, ge.BijectiveViewOp) or _widens(op):
            yield from _consumers(op.results[0], is_stored=False)
        else:
            yield op, is_stored
