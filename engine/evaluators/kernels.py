"""Runs a kernel's body on all the points of its domain at once.

A value is a tensor with an axis for each of the domain's, of size 1 where it does not vary.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import arith, math
from xdsl.dialects.builtin import IntegerType
from xdsl.ir import Attribute, Operation, SSAValue

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.syntax import where
from transroad.engine.evaluators.graphs import ELEMENTWISE, attention
from transroad.runtime.execution.slots import Check
from transroad.runtime.tensors.forms import TORCH_DTYPES
from transroad.support.encoding import CodeFormat
from transroad.support.errors import Error
from transroad.support.index import evaluate, tabulate

_AS_IN_GE: dict[type[Operation], tuple[type[Operation], ...]] = {
    ge.AddOp: (arith.AddfOp, arith.AddiOp),
    ge.SubOp: (arith.SubfOp, arith.SubiOp),
    ge.MulOp: (arith.MulfOp, arith.MuliOp),
    ge.DivOp: (arith.DivfOp, arith.DivSIOp),
    ge.RemOp: (kernel.FmodOp, arith.RemSIOp),
    ge.PowOp: (math.PowFOp,),
    ge.MaximumOp: (arith.MaximumfOp, arith.MaxSIOp),
    ge.MinimumOp: (arith.MinimumfOp, arith.MinSIOp),
    ge.AndOp: (arith.AndIOp,),
    ge.OrOp: (arith.OrIOp,),
    ge.XorOp: (arith.XOrIOp,),
    ge.ShlOp: (arith.ShLIOp,),
    ge.ShrOp: (arith.ShRSIOp,),
    ge.NegOp: (arith.NegfOp,),
    ge.AbsOp: (math.AbsFOp, math.AbsIOp),
    ge.RoundOp: (math.RoundEvenOp,),
    ge.SelectOp: (arith.SelectOp,),
    ge.CastOp: (
        arith.ExtFOp,
        arith.TruncFOp,
        arith.ExtSIOp,
        arith.TruncIOp,
        arith.SIToFPOp,
        arith.FPToSIOp,
    ),
}
_FUNCTIONS: Mapping[str, Callable[..., Tensor]] = {
    **{kind.name.replace("ge.", "math."): function for kind, function in ELEMENTWISE.items()},
    **{own.name: ELEMENTWISE[kind] for kind, owns in _AS_IN_GE.items() for own in owns},
}
_RELATIONS = {"eq": operator.eq, "ne": operator.ne, "une": operator.ne, "oeq": operator.eq}
_RELATIONS |= {sign + x: getattr(operator, x) for sign in "os" for x in ("lt", "le", "gt", "ge")}
_COMBINERS = {"sum": "sum", "product": "prod", "max": "amax", "min": "amin"}


def run_kernel(function: kernel.FuncOp, buffers: Sequence[Tensor], sizes: Sequence[int]) -> None:
    """Each buffer is flat. All loads come before any store."""
    points = _Points(function, buffers, sizes)
    if all(n for axis, n in points.extents.items() if axis[0] in "dmn"):
        for op in function.body.block.ops:
            points.compute(op)
        for store in function.find(kernel.StoreOp):
            points.store(store)


class _Points:
    def __init__(self, function: kernel.FuncOp, buffers: Sequence[Tensor], sizes: Sequence[int]):
        named = dict(zip(function.size_hints, sizes, strict=True))
        self.extents = {axis: evaluate(n, named) for axis, n in function.domain.items()}
        self._device = buffers[0].device if buffers else torch.device("cpu")
        self._names: dict[str, Any] = {**named}
        for axis, extent in self.extents.items():
            shape = [extent if other == axis else 1 for other in self.extents]
            self._names[axis] = torch.arange(extent, device=self._device).view(shape)
        self._values: dict[SSAValue, Tensor] = {
            argument: x.view(torch.int8) if x.dtype is torch.uint8 else x
            for argument, x in zip(function.buffers, buffers, strict=True)
        }

    def compute(self, op: Operation) -> None:
        if op.results:
            results = self._results(op, [self._values[x] for x in op.operands])
            for result, x in zip(op.results, results, strict=False):
                self._values[result] = x.to(_dtype(result.type))

    def store(self, op: kernel.StoreOp) -> None:
        buffer, value = self._values[op.buffer], self._values[op.value]
        offsets, mask = self._places(op)
        shape = [n if op.accumulate and axis[0] in "dmn" else 1 for axis, n in self.extents.items()]
        offsets, value, mask, _ = torch.broadcast_tensors(
            offsets, value, mask, mask.new_ones(shape)
        )
        offsets, value = offsets[mask], value[mask]
        if op.combiner:
            buffer.scatter_reduce_(0, offsets, value, _COMBINERS[op.combiner.data])
        else:
            buffer.index_put_((offsets,), value, op.accumulate is not None)

    def _results(self, op: Operation, operands: list[Tensor]) -> Sequence[Tensor]:
        match op:
            case kernel.LoadOp():
                (offsets, mask), buffer = self._places(op), operands[0]
                found = (buffer if len(buffer) else buffer.new_zeros(1))[offsets.where(mask, 0)]
                return [found.where(mask, found.new_zeros(()))]
            case kernel.ApplyOp():
                return [self._expressions(op)[0] * self._mask(op)]
            case kernel.WithinOp() | kernel.CheckOp():
                x, end = self._expressions(op)
                is_inside, mask = (x >= 0) & (x < end), self._mask(op)
                if isinstance(op, kernel.CheckOp) and (mask & ~is_inside).any():
                    raise Check(op.fault.data, where(op)).error()
                return [is_inside & mask]
            case kernel.RowReduceOp():
                return [self._reduce(op, operands[0])]
            case kernel.ContractOp():
                wide = torch.float64 if op.is_integer else torch.float32
                lhs, rhs = (x.to(wide) for x in self._matrices(op, operands))
                product = lhs @ rhs
                return [self._unfolded(product.long() if op.is_integer else product)]
            case kernel.AttendOp():
                result, rows = attention(op, *(x.float() for x in self._matrices(op, operands)))
                return [self._unfolded(result), self._unfolded(rows[..., None])]
            case kernel.AttendGradientOp():
                matrices = [x.float() for x in self._matrices(op, operands)]
                return [self._unfolded(_attend_gradient(op, matrices))]
            case kernel.DecodeCodeOp():
                byte, scale, zero_point, *half = operands
                return [(_code(op.format, byte, *half) - zero_point) * scale]
            case arith.ConstantOp():
                number = op.value.value.data  # type: ignore[union-attr]
                dtype = torch.float64 if isinstance(number, float) else torch.int64
                return [self._spread(torch.tensor(number, dtype=dtype, device=self._device))]
        return [_scalar(op, operands)]

    def _spread(self, x: Tensor) -> Tensor:
        return x if x.ndim else x.view([1] * len(self.extents))

    def _mask(self, op: kernel.IndexedOp) -> Tensor:
        always = self._spread(torch.tensor(True, device=self._device))
        return always if op.mask is None else self._values[op.mask]

    def _expressions(self, op: kernel.IndexedOp) -> list[Tensor]:
        names = self._names | {name: self._values[x] for name, x in op.indices.items()}
        tables = (torch.as_tensor(tabulate(x, names), device=self._device) for x in op.expressions)
        return [*map(self._spread, tables)]

    def _places(self, op: kernel.AccessOp) -> tuple[Tensor, Tensor]:
        (offsets,), mask, span = self._expressions(op), self._mask(op), len(self._values[op.buffer])
        if (mask & ((offsets < 0) | (offsets >= span))).any():
            hint = "mend the offset, or mask it with a kernel.within or a kernel.check"
            raise Error(
                f"{op.name} reaches outside its {span} elements", where=where(op), hint=hint
            )
        return offsets, mask

    def _reduce(self, op: kernel.RowReduceOp, x: Tensor) -> Tensor:
        x = x.expand([n if axis[0] == "r" else -1 for axis, n in self.extents.items()])
        kept = sum(axis[0] == "d" for axis in self.extents)
        rows, combiner = x.flatten(kept), op.combiner.data
        if not rows.shape[-1] and combiner in ("max", "min"):
            limit = dtype_of(op.result.type).limits[combiner == "min"]
            rows = rows.new_full((*rows.shape[:-1], 1), limit)
        total: Tensor = getattr(rows, _COMBINERS[combiner])(-1)
        return total.view(*total.shape, *[1] * (x.ndim - kept))

    def _matrices(self, op: kernel.MatrixOp, operands: Sequence[Tensor]) -> list[Tensor]:
        """Each operand as a batch of matrices, with the two axes that the op gives it."""
        names, matrices = list(self.extents), []
        batch = [at for at, axis in enumerate(names) if axis[0] == "d"]
        for x, axes in zip(operands, op.operand_axes, strict=False):
            whole = x.expand([n if axis in axes else -1 for axis, n in self.extents.items()])
            order = [*batch, *map(names.index, axes)]
            others = [at for at in range(len(names)) if at not in order]
            matrices.append(whole.permute(*others, *order)[(0,) * len(others)])
        return matrices

    def _unfolded(self, matrices: Tensor) -> Tensor:
        """A batch of `m` x `n` matrices, as a value."""
        return matrices.view(*matrices.shape, *[1] * (len(self.extents) - matrices.ndim))


def _dtype(type: Attribute) -> torch.dtype:
    return TORCH_DTYPES[dtype_of(type)]


def _scalar(op: Operation, operands: Sequence[Tensor]) -> Tensor:
    if isinstance(op, arith.ExtUIOp | arith.UIToFPOp):
        assert isinstance(op.input.type, IntegerType)
        return operands[0].long() & (1 << min(op.input.type.bitwidth, 63)) - 1
    function = _FUNCTIONS.get(op.name)
    if isinstance(op, arith.CmpfOp):
        function = _RELATIONS.get(arith.CMPF_COMPARISON_OPERATIONS[op.predicate.value.data])
    elif isinstance(op, arith.CmpiOp):
        function = _RELATIONS.get(arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data])
    elif isinstance(op, arith.DivSIOp | arith.RemSIOp):  # as in native code, which must not trap
        operands = [operands[0], operands[1].where(operands[1] != 0, 1)]
    if function is None:
        hint = "a kernel may use the ops and predicates that the fuse pass emits"
        raise Error(f"cannot evaluate this {op.name}", where=where(op), hint=hint)
    return function(*operands)


def _code(format: CodeFormat, byte: Tensor, half: Tensor | None = None) -> Tensor:
    if format is CodeFormat.fp8:
        return byte.view(torch.float8_e4m3fn).float()
    bits = (byte.long() >> (0 if half is None else 4 * half)) & (1 << format.bits) - 1
    sign = 1 << format.bits - 1 if format.is_signed_integer else 0
    return ((bits ^ sign) - sign).float()


def _attend_gradient(op: kernel.AttendGradientOp, matrices: Sequence[Tensor]) -> Tensor:
    own, other, terms, log_sum_exp, *more = matrices
    scores = op.factor * (own @ other.mT) + (more[-1] if op.bias else 0)
    if op.causal:
        ones = scores.new_ones(scores.shape[-2:], dtype=torch.bool)
        is_ahead = ones.triu(1) if op.has_queries_as_rows else ones.tril(-1)
        scores = scores.masked_fill(is_ahead, -torch.inf)
    weights = (scores - log_sum_exp).clamp(max=0).exp()
    if op.slopes:
        lhs, rhs, drift = more[:3]
        weights = weights * (lhs @ rhs.mT - drift)
    return weights @ terms
