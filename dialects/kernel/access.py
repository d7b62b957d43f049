"""Access analysis: how a kernel's loads and stores move through memory."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr, f32, i8
from xdsl.ir import Attribute, Operation, SSAValue

from transroad.dialects.kernel.body import (
    AccessOp,
    AttendOp,
    BufferType,
    DecodeCodeOp,
    IndexedOp,
    LoadOp,
    MatrixOp,
    Panels,
    RowReduceOp,
    StoreOp,
    WithinOp,
)
from transroad.support.encoding import CodeFormat
from transroad.support.index import (
    Division,
    Size,
    ceil_div,
    is_nonnegative,
    substitute,
    terms,
    var,
    variables,
)

LANE = var("lane")
"""0, 1, 2, ... across the lanes of a vector."""

SHORTEST_RUN = 8
"""Shorter runs are not worth an address of their own."""


class Run(NamedTuple):
    """Elements along `k` that one address and a constant stride reach."""

    length: Size
    stride: int


class Codes(NamedTuple):
    """A right operand that is stored as bytes."""

    bytes: SSAValue
    format: CodeFormat
    decode: DecodeCodeOp | None
    """None if the bytes are multiplied as they are."""


def codes_of(rhs: SSAValue) -> Codes | None:
    if rhs.type == i8:
        return Codes(rhs, CodeFormat.int8, None)
    op = rhs.owner.operands[0].owner if isinstance(rhs.owner, arith.TruncFOp) else rhs.owner
    return Codes(op.byte, op.format, op) if isinstance(op, DecodeCodeOp) else None


def stored_operand(rhs: SSAValue) -> SSAValue:
    """A right operand, or its codes."""
    return codes.bytes if (codes := codes_of(rhs)) else rhs


def producers(values: Iterable[SSAValue]) -> Iterator[Operation]:
    """The ops that `values` are computed from, down to loads and to what combines many points."""
    seen, todo = set(), list(values)
    while todo:
        op = todo.pop().owner
        if isinstance(op, Operation) and op not in seen:
            seen.add(op)
            yield op
            if not isinstance(op, RowReduceOp | MatrixOp):
                todo += op.operands


def loads_of(value: SSAValue) -> list[LoadOp]:
    return [op for op in producers([value]) if isinstance(op, LoadOp)]


def contiguous_axes(access: AccessOp, domain: Mapping[str, Size]) -> list[str]:
    """The axes along which `access` moves by one element."""
    strides = terms(access.offset)
    return [axis for axis, extent in domain.items() if extent != 1 and strides.get((axis,)) == 1]


class Accesses:
    """Those of one kernel's body."""

    def __init__(self, ops: Iterable[Operation], domain: Mapping[str, Size]):
        self.ops, self.domain = list(ops), dict(domain)
        self.stores = [op for op in self.ops if isinstance(op, StoreOp)]
        self.along = dependence(self.ops, domain)

    def is_contiguous(self, access: AccessOp, axis: str, lanes: int) -> bool:
        """Whether the elements of a vector along `axis` are adjacent in memory."""
        if any(axis in self.along[index] for index in access.indices.values()):
            return False
        offset = substitute(access.offset, {axis: var(axis) * lanes + LANE}, {str(LANE): lanes})
        return str(LANE) not in variables(offset - LANE)

    def is_vectorizable(self, value: SSAValue, axis: str, lanes: int) -> bool:
        """Whether a vector of `value` along `axis` needs no gather."""
        loads = (op for op in loads_of(value) if axis in self.along[op.result])
        return all(self.is_contiguous(op, axis, lanes) for op in loads)

    def rhs_panels(self, rhs: SSAValue) -> Panels | None:
        """How a right operand is packed: as its buffer says, or if it is row-major as one panel."""
        if not (load := self._plain_load(rhs)):
            return None
        assert isinstance(load.buffer.type, BufferType)
        if panels := load.buffer.type.panels:
            return panels
        columns = self.domain["n"]
        whole = Panels(columns) if isinstance(columns, int) and columns else None
        return whole if whole and self.is_in_panels(rhs, whole) else None

    def is_in_panels(self, rhs: SSAValue, panels: Panels, depth: Size | None = None) -> bool:
        """Whether each panel of a right operand is contiguous, and the last is there in full.

        Those of a quantized one are of its codes. `depth` terms may be read, if more than all.
        """
        if not (load := self._plain_load(stored_operand(rhs))):
            return False
        width, interleave = panels
        per_byte = codes.format.per_byte if (codes := codes_of(rhs)) else 1
        row = var("row") if interleave > 1 else 0
        place = {"n": var("n") * width + LANE, "k": (var("k") * interleave + row) * per_byte}
        offset = substitute(load.offset, place, {str(LANE): width, str(row): interleave})
        start = substitute(offset, {"k": 0, str(LANE): 0, str(row): 0})
        if offset != start + (var("k") * width + LANE) * interleave + row:
            return False
        if _divisions(start) or any(factor < 0 for factor in terms(start).values()):
            return False
        ends = {axis: extent - 1 for axis, extent in self.domain.items() if axis[0] == "d"}
        ends |= {name: _greatest(index) or 0 for name, index in load.indices.items()}
        last = substitute(start, ends | {"n": ceil_div(self.domain["n"], width) - 1})
        assert isinstance(load.buffer.type, BufferType)
        rows = ceil_div(self.domain["k"] if depth is None else depth, per_byte)
        return is_nonnegative(load.buffer.type.span.data[0] - last - rows * width)

    def is_uniform(self, value: SSAValue, axis: str, length: int) -> bool:
        """Whether `value` stays the same within each block of this `length` along `axis`."""
        place, extents = {axis: var(axis) * length + LANE}, {str(LANE): length}
        indexed = (op for op in producers([value]) if isinstance(op, IndexedOp))
        moved = (substitute(x, place, extents) for op in indexed for x in op.expressions)
        return str(LANE) not in variables(*moved)

    def is_column_major(self, rhs: SSAValue) -> bool:
        """Whether a right operand is stored as `[N][K]`, as a linear layer's weight is."""
        if not (load := self._plain_load(rhs)):
            return False
        return load.offset - substitute(load.offset, {"n": 0}) == var("n") * self.domain["k"]

    def is_k_contiguous(self, operand: SSAValue) -> bool:
        """Whether it is plain float32 in memory, at consecutive addresses along all of `k`."""
        load = self._plain_load(operand)
        return bool(load and operand.type == f32 and _stride_along(load.offset, "k") == 1)

    def oihw_block(self, rhs: SSAValue, lanes: int) -> tuple[int, int] | None:
        """The channels and taps in each block of `k`, if `rhs` is a filter in OIHW order.

        In the sum, the channel changes fastest. In memory, the tap does.
        """
        if not (load := self._plain_load(rhs)) or rhs.type != f32:
            return None
        start = substitute(load.offset, {"k": 0})
        taps = substitute(load.offset, {"k": 1}) - start
        channels = min(_periods_of_k(load.offset), default=0)
        if not isinstance(taps, int) or taps < 2 or not channels or channels * taps % lanes:
            return None
        depth, tap, channel = self.domain["k"], var("tap"), var("channel")
        block = var("k") * channels * taps if depth != channels * taps else 0
        place = {"k": block + tap * channels + channel}
        offset = substitute(load.offset, place, {"tap": taps, "channel": channels})
        is_oihw = offset == start + block + channel * taps + tap
        return (channels, taps) if is_oihw and depth % (channels * taps) == 0 else None

    def _plain_load(self, value: SSAValue) -> LoadOp | None:
        """One with no mask. Any loaded index is clamped, and picks a whole matrix."""
        if not isinstance(load := value.owner, LoadOp) or load.mask is not None:
            return None
        picks = load.indices.values()
        is_whole = all(axis[0] == "d" for index in picks for axis in self.along[index])
        return load if is_whole and None not in map(_greatest, picks) else None

    def lhs_run(self, lhs: SSAValue, type: Attribute = f32) -> Run | None:
        """The longest run in which a left operand of `type` is either all padding or all there.

        That is a row or a column of a matrix, and the channels of one tap of a convolution.
        """
        load, depth = lhs.owner, self.domain["k"]
        if not isinstance(load, LoadOp) or load.indices or lhs.type != type:
            return None
        masks = list(producers(load.inputs))
        if not all(isinstance(op, WithinOp) for op in masks):
            return None
        if not masks and (stride := _stride_along(load.offset, "k")):
            return Run(depth, stride)
        conditions = [x for op in masks if isinstance(op, WithinOp) for x in op.expressions]
        periods = _periods_of_k(load.offset, *conditions)
        periods |= {depth} if isinstance(depth, int) else set()
        for length in sorted((n for n in periods if n >= SHORTEST_RUN), reverse=True):
            place, extents = {"k": var("k") * length + LANE}, {str(LANE): length}
            stride = _stride_along(substitute(load.offset, place, extents), str(LANE))
            is_even = stride == 1 or (stride and not masks)
            changing = variables(*(substitute(x, place, extents) for x in conditions))
            if is_even and depth % length == 0 and str(LANE) not in changing:
                return Run(length, stride)
        return None


def dependence(
    ops: Iterable[Operation], domain: Mapping[str, Size]
) -> dict[SSAValue, frozenset[str]]:
    """The axes along which each value of a body varies."""
    along: dict[SSAValue, frozenset[str]] = {}
    kept = frozenset(axis for axis in domain if axis[0] in "dmn")
    for op in ops:
        own = variables(*op.expressions) if isinstance(op, IndexedOp) else frozenset()
        axes = own.intersection(domain).union(*(along.get(x, ()) for x in op.operands))
        if isinstance(op, RowReduceOp | MatrixOp):
            axes = kept
        along.update(dict.fromkeys(op.results, axes))
        if isinstance(op, AttendOp) and op.log_sum_exp:
            along[op.log_sum_exp] = axes - {"n"}
    return along


def _greatest(index: SSAValue) -> int | None:
    """Of an index that is clamped between 0 and a constant."""
    match index.owner:
        case arith.MinSIOp(lhs=SSAValue(owner=arith.MaxSIOp(rhs=least)), rhs=most):
            return _integer(most) if _integer(least) == 0 else None
    return None


def _integer(value: SSAValue) -> int | None:
    number = value.owner.value if isinstance(value.owner, arith.ConstantOp) else None
    return number.value.data if isinstance(number, IntegerAttr) else None


def _stride_along(offset: Size, axis: str) -> int:
    """By how much `offset` moves with each step along `axis`, or 0 if that varies."""
    stride = terms(offset).get((axis,), 0)
    return 0 if axis in variables(offset - stride * var(axis)) else stride


def _periods_of_k(*sizes: Size) -> set[int]:
    divisions = (atom for size in sizes for atom in _divisions(size) if "k" in atom.variables)
    return {atom.denominator for atom in divisions if isinstance(atom.denominator, int)}


def _divisions(size: Size) -> list[Division]:
    own = [atom for monomial in terms(size) for atom in monomial if isinstance(atom, Division)]
    return own + [inner for atom in own for inner in _divisions(atom.numerator)]


def is_gelu_curve(op: Operation) -> bool:
    """A float32 erf or tanh to which 1 is added, so that it needs no precision near zero."""

    def is_one(value: SSAValue) -> bool:
        return isinstance(x := value.owner, arith.ConstantOp) and x.value == FloatAttr(1, f32)

    users = (use.operation for result in op.results for use in result.uses)
    adds_one = (isinstance(x, arith.AddfOp) and any(map(is_one, x.operands)) for x in users)
    return op.name in ("math.erf", "math.tanh") and all(adds_one)
