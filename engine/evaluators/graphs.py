"""Runs `ge` ops one by one with plain PyTorch. This is the definition of what each op means.

Every tensor here is a logical one. A layout matters only where someone else sees the strides:
in a function's results, and in the operands of a library call.
"""

import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import spec_of
from transroad.dialects.syntax import where
from transroad.runtime.execution.control import size_from_data
from transroad.runtime.execution.library import library_function
from transroad.runtime.execution.tasks import HostFunction
from transroad.runtime.tensors.forms import TORCH_DTYPES, empty
from transroad.support import index
from transroad.support.encoding import CodeFormat
from transroad.support.errors import DivisionByZero, Error, IndexOutOfRange, unknown
from transroad.support.index import Size
from transroad.support.utils.interrupts import signal_poll
from transroad.transforms.analysis.effects import live_ins


def _divide(x: Tensor, y: Tensor) -> Tensor:
    if x.is_floating_point():
        return x / y
    # The least integer over -1 wraps, where the processor would trap.
    return torch.where(y == -1, -x, torch.div(x, torch.where(y == -1, 1, y), rounding_mode="trunc"))


def _remainder(x: Tensor, y: Tensor) -> Tensor:
    if x.is_floating_point():
        # PyTorch's vector code for float32 gives NaN where the quotient overflows.
        return torch.fmod(x.double(), y.double())
    return x - _divide(x, y) * y


def _random(counter: Tensor) -> Tensor:
    def mixed(x: Tensor) -> Tensor:
        for shift, factor in ge.RandomOp.ROUNDS:
            x = (x ^ x >> shift) * factor & 0xFFFFFFFF
        return x

    low, high = counter & 0xFFFFFFFF, counter >> 32 & 0xFFFFFFFF
    return (mixed(mixed(low) ^ high) >> 8).float() / (1 << 24)


ELEMENTWISE: Mapping[type[Operation], Callable[..., Tensor]] = {
    ge.CastOp: lambda x: x,
    ge.RandomOp: _random,
    ge.SelectOp: torch.where,
    ge.AddOp: operator.add,
    ge.SubOp: operator.sub,
    ge.MulOp: operator.mul,
    ge.DivOp: _divide,
    ge.RemOp: _remainder,
    ge.PowOp: torch.pow,
    ge.Atan2Op: torch.atan2,
    ge.MaximumOp: torch.maximum,
    ge.MinimumOp: torch.minimum,
    ge.AndOp: operator.and_,
    ge.OrOp: operator.or_,
    ge.XorOp: operator.xor,
    ge.ShlOp: lambda x, count: x << (count & 63),
    ge.ShrOp: lambda x, count: x >> (count & 63),
    ge.EqOp: operator.eq,
    ge.NeOp: operator.ne,
    ge.LtOp: operator.lt,
    ge.LeOp: operator.le,
    ge.NegOp: operator.neg,
    ge.AbsOp: torch.abs,
    ge.ExpOp: torch.exp,
    ge.Expm1Op: torch.expm1,
    ge.LogOp: torch.log,
    ge.Log1pOp: torch.log1p,
    ge.SqrtOp: torch.sqrt,
    ge.RsqrtOp: torch.rsqrt,
    ge.TanhOp: torch.tanh,
    ge.ErfOp: torch.erf,
    ge.SinOp: torch.sin,
    ge.CosOp: torch.cos,
    ge.FloorOp: torch.floor,
    ge.CeilOp: torch.ceil,
    ge.TruncOp: torch.trunc,
    ge.RoundOp: torch.round,
}


@dataclass(frozen=True)
class Evaluator:
    sizes: dict[str, int]
    variables: Mapping[str, Tensor]
    device: torch.device
    host: Mapping[str, HostFunction]
    functions: Mapping[str, func.FuncOp]
    symbols: Mapping[str, ge.SymbolOp]

    def ops_of(self, block: Block) -> list[Operation]:
        return list(block.ops)

    def run_block(
        self, block: Block, arguments: Sequence[Tensor], outer: Mapping[SSAValue, Tensor]
    ) -> list[Tensor]:
        """Gives the operands of its terminator. `outer` has the values that it captures."""
        own: dict[SSAValue, Tensor] = dict(zip(block.args, arguments, strict=True))
        values = ChainMap(own, outer)  # type: ignore[arg-type]
        *body, end = self.ops_of(block)
        last_users = {value: op for op in (*body, end) for value in live_ins(op)}
        for op in body:
            operands = [values[operand] for operand in op.operands]
            if isinstance(op, ge.ControlOp):
                results = self.run_regions(op, operands, values)
            else:
                results = self.run(op, operands)
            for result, tensor in zip(op.results, results, strict=True):
                own[result] = tensor.to(TORCH_DTYPES[spec_of(result).dtype])
            for value in live_ins(op):
                if last_users[value] is op:
                    own.pop(value, None)
        return [values[operand] for operand in end.operands]

    def run_regions(
        self, op: ge.ControlOp, operands: list[Tensor], outer: Mapping[SSAValue, Tensor]
    ) -> Sequence[Tensor]:
        if isinstance(op, ge.IfOp):
            return self.run_block((op.if_true if operands[0] else op.if_false).block, [], outer)
        assert isinstance(op, ge.WhileOp)
        carried, poll = operands, signal_poll()
        while self.run_block(op.test.block, carried, outer)[0]:
            poll()
            carried = self.run_block(op.body.block, carried, outer)
        return carried

    def run(self, op: Operation, operands: list[Tensor]) -> Sequence[Tensor]:
        """The results of `op`, which may still have to be rounded to their dtypes."""
        match op:
            case ge.RefOp():
                if op.variable_name not in self.variables:
                    raise unknown("variable", op.variable_name, self.variables)
                return [self.variables[op.variable_name]]
            case ge.RowsOp():
                self.require(op, op.guards())
                start, count = self.numbers((*op.start.data, spec_of(op.result).shape[0]))
                return [operands[0].narrow(0, start, count)]
            case ge.ReadOp() | ge.OptimizationBarrierOp():
                return [operands[0].clone()]
            case ge.AssignOp():
                operands[0].copy_(operands[1].clone())  # An argument may overlap the ref.
                return []
            case ge.RequireOp():
                self.require(op, op.guards.data)
                return []
            case ge.LibraryOp():
                function = library_function(op.operator.data, op.arguments.data, self.device)
                tensors = [*map(self.laid_out, op.operands, operands)]
                return function(tensors, self.numbers(op.sizes.data if op.sizes else ()))
            case ge.HostOp(function=name) | ge.AllReduceOp(group=name):
                if name.data not in self.host:
                    raise unknown("host function", name.data, self.host)
                tensors = [*map(self.laid_out, op.operands, operands)]
                return self.host[name.data](tensors, self.sizes)
            case ge.LayerCallOp():
                callee = self.functions[op.callee_name]
                own = {x: self.variables[op.renamed(x)] for x in ge.variables_used(callee, {})}
                return replace(self, variables=own).run_block(callee.body.block, operands, {})
            case ge.BindOp(symbol=name):
                limits = self.symbols[name.data].limits
                self.sizes[name.data] = size_from_data(operands[0], limits, where(op))
                return []
            case ge.ArgsortOp():
                length, wanted = (spec_of(x).shape[-1] for x in (op.source, op.result))
                self.require(op, [length - wanted])
                order = operands[0].argsort(stable=True, descending=op.descending is not None)
                return [order[..., : self.numbers([wanted])[0]]]
            case ge.FenceOp():
                return []
            case ge.AttentionOp():
                return attention(op, *(x.float() for x in operands))[: len(op.results)]
            case ge.AttentionGradientOp():
                return [_attention_gradient(op, *(x.float() for x in operands))]
            case ge.PureOp():
                return [self.compute(op, operands, self.numbers(spec_of(op.result).shape))]
        hint = "write it with the ops that docs/reference.md lists"
        raise Error(f"cannot evaluate {op.name}", where=where(op), hint=hint)

    def compute(self, op: ge.PureOp, operands: list[Tensor], shape: list[int]) -> Tensor:
        match op:
            case ge.ConstantOp():
                dtype = torch.float64 if isinstance(op.number, float) else torch.int64
                return torch.tensor(op.number, dtype=dtype, device=self.device).expand(shape)
            case ge.IndexOp():
                return self.tabulate(op.expression, shape)
            case ge.ElementwiseOp():
                return _elementwise(op, operands)
            case ge.GatherMatmulOp():
                self.require(op, op.guards())
                lhs, rhs, picks = operands
                result = lhs.new_empty(shape, dtype=torch.float32)
                for pick in (picks := picks.clamp(0, len(rhs) - 1)).unique():
                    result[picks == pick] = lhs[picks == pick].float() @ rhs[pick].float()
                return result
            case ge.TransdataOp():
                return operands[0]
            case ge.ReshapeOp():
                return operands[0].reshape(shape)
            case ge.TransposeOp():
                return operands[0].permute(op.order)
            case ge.BroadcastOp():
                return operands[0].expand(shape)
            case ge.SliceOp():
                return self.look_up(op, operands[0], op.source_index(index.axes(len(shape))), shape)
            case ge.ConcatOp():
                return torch.cat(operands, op.axis)
            case ge.GatherOp():
                source, *indices = operands
                for axis, picks in zip(op.indexed_axes, indices, strict=True):
                    _check_range(op, picks, axis, source.shape[axis])
                return self.look_up(op, source, op.at.data, shape, indices)
            case ge.WindowOp():
                return self.window(op, operands[0], shape)
            case ge.ConvolutionOp():
                return _convolution(op, operands[0], operands[1], shape)
            case ge.ScatterOp():
                return self.scatter(op, *operands)
            case ge.ReduceOp():
                return _reduce(op, operands[0], shape)
            case ge.MixOp():
                parts = operands[0].unbind(op.axis)
                terms = ((w * x for w, x in zip(row, parts, strict=True) if w) for row in op.rows)
                return torch.stack([sum(row, torch.zeros_like(parts[0])) for row in terms], op.axis)
            case ge.DecodeOp():
                return _decode(op, operands[0], operands[1], operands[2], shape[-1])
            case ge.MatmulOp() if not operands[0].is_floating_point():
                return (operands[0].double() @ operands[1].double()).long()  # it is exact
            case ge.MatmulOp():
                return operands[0].float() @ operands[1].float()
        raise Error(f"cannot evaluate {op.name}", where=where(op))

    def look_up(
        self,
        op: ge.SliceOp | ge.GatherOp,
        source: Tensor,
        at: Sequence[Size],
        shape: list[int],
        indices: Sequence[Tensor] = (),
    ) -> Tensor:
        if 0 in shape:
            return source.new_empty(shape)
        self.require(op, op.guards())
        return source[tuple(self.tabulate(entry, shape, indices) for entry in at)].expand(shape)

    def window(self, op: ge.WindowOp, source: Tensor, shape: list[int]) -> Tensor:
        """Each axis gets one more element, of `fill`, which every index outside it takes."""
        wider = source.new_empty([size + 1 for size in source.shape])
        wider[...] = torch.tensor(
            op.number, dtype=torch.double if source.is_floating_point() else None
        )
        wider[tuple(map(slice, source.shape))] = source
        places = zip(
            (self.tabulate(entry, shape) for entry in op.at.data), source.shape, strict=True
        )
        return wider[tuple(x.where((x >= 0) & (x < size), size) for x, size in places)].expand(
            shape
        )

    def scatter(self, op: ge.ScatterOp, base: Tensor, updates: Tensor, *indices: Tensor) -> Tensor:
        for axis, picks in zip(op.indexed_axes, indices, strict=True):
            _check_range(op, picks, axis, base.shape[axis])
        result = base.clone(memory_format=torch.contiguous_format)
        if updates.numel():
            self.require(op, op.guards())
            places = (self.tabulate(entry, list(updates.shape), indices) for entry in op.at.data)
            flat = sum((x * step for x, step in zip(places, result.stride(), strict=True)), 0)
            offsets = torch.as_tensor(flat, device=self.device).expand(updates.shape)
            if op.combiner:
                how = {"product": "prod", "max": "amax", "min": "amin"}[op.combiner.data]
                result.view(-1).scatter_reduce_(0, offsets.flatten(), updates.flatten(), how)
            else:
                result.view(-1).index_put_((offsets,), updates, op.accumulate is not None)
        return result

    def tabulate(self, size: Size, shape: list[int], indices: Sequence[Tensor] = ()) -> Tensor:
        """The value of `size` at each index `(d0, d1, ...)` of `shape`."""
        names: dict[str, Any] = {f"i{number}": picks for number, picks in enumerate(indices)}
        for axis, extent in enumerate(shape):
            trailing = [1] * (len(shape) - 1 - axis)
            names[f"d{axis}"] = torch.arange(extent, device=self.device).view(extent, *trailing)
        table = index.tabulate(size, {**self.sizes, **names})
        return torch.as_tensor(table, device=self.device).expand(shape)

    def numbers(self, sizes: Iterable[Size]) -> list[int]:
        return [index.evaluate(size, self.sizes) for size in sizes]

    def require(self, op: Operation, guards: Iterable[Size]) -> None:
        for guard in guards:
            if index.evaluate(guard, self.sizes) < 0:
                message = f"{op.name} needs {guard} >= 0, but the sizes are {dict(self.sizes)}"
                raise Error(message, where=where(op), hint="check the shapes of the inputs")

    def laid_out(self, value: SSAValue, tensor: Tensor) -> Tensor:
        """A copy with the strides of `value`'s type, or a contiguous one if none can be written."""
        spec = spec_of(value)
        if spec.is_tiled or 0 in self.numbers(spec.strides):
            spec = replace(spec, layout=None)
        return empty(spec, self.sizes, self.device).copy_(tensor)


def _elementwise(op: ge.ElementwiseOp, operands: list[Tensor]) -> Tensor:
    if isinstance(op, ge.DivOp | ge.RemOp) and not op.dtype.is_float and not operands[1].all():
        hint = "divide floats, or keep zeros out of the divisor"
        raise DivisionByZero("integer division by zero", where=where(op), hint=hint)
    if not isinstance(op, ge.CastOp | ge.SelectOp):
        operands = [x.to(TORCH_DTYPES[op.dtype.arithmetic]) for x in operands]
    return ELEMENTWISE[type(op)](*operands)


def _decode(
    op: ge.DecodeOp, codes: Tensor, scales: Tensor, zero_points: Tensor, length: int
) -> Tensor:
    if op.format is CodeFormat.fp8:
        codes = codes.view(torch.float8_e4m3fn)
    elif op.format.per_byte == 2:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        if op.format.is_signed_integer:
            codes = (codes ^ 8).float() - 8
    group = torch.arange(length, device=codes.device) // op.group.value.data
    centered = codes.float()[..., :length] - zero_points.float()[..., group]
    return centered * scales.float()[..., group]


def _reduce(op: ge.ReduceOp, x: Tensor, shape: list[int]) -> Tensor:
    dtype = spec_of(op.result).dtype
    if not op.reduced:
        return x
    if isinstance(op, ge.SumOp):
        return x.to(TORCH_DTYPES[dtype.arithmetic]).sum(op.reduced, keepdim=True)
    if isinstance(op, ge.ProductOp):
        wide = x.to(TORCH_DTYPES[dtype.arithmetic])
        return reduce(lambda part, axis: part.prod(axis, keepdim=True), op.reduced, wide)
    is_max = isinstance(op, ge.MaxOp)
    if not x.numel():
        return x.new_full(shape, dtype.limits[0 if is_max else 1])
    return (x.amax if is_max else x.amin)(op.reduced, keepdim=True)


def _convolution(op: ge.ConvolutionOp, x: Tensor, w: Tensor, shape: list[int]) -> Tensor:
    if not x.numel() or not w.numel() or 0 in shape:
        return x.new_zeros(shape)
    strides, padding, dilations = map(ge.integers, (op.strides, op.padding, op.dilations))
    x, w = (y.to(TORCH_DTYPES[spec_of(op.result).dtype.arithmetic]) for y in (x, w))
    none = [0] * len(strides)

    def fitted(tensor: Tensor, before: Sequence[int], sizes: Sequence[int]) -> Tensor:
        wide = [n for p, size in zip(before, sizes, strict=True) for n in (abs(p) + size, abs(p))]
        spans = (slice(abs(p) - p, abs(p) - p + n) for p, n in zip(before, sizes, strict=True))
        return torch.nn.functional.pad(tensor, wide[::-1])[(slice(None), slice(None), *spans)]

    if op.transposed:
        w = w.unflatten(0, (op.groups, -1)).transpose(1, 2).flatten(0, 1)
        whole = torch.convolution(x, w, None, strides, none, dilations, True, none, op.groups)
        return fitted(whole, [-p for p in padding], shape[2:])
    steps = zip(shape[2:], strides, w.shape[2:], dilations, strict=True)
    x = fitted(x, padding, [(n - 1) * s + (taps - 1) * d + 1 for n, s, taps, d in steps])
    return torch.convolution(x, w, None, strides, none, dilations, False, none, op.groups)


def _scores(
    op: ge.AttentionOp | ge.AttentionGradientOp | kernel.AttendOp,
    query: Tensor,
    key: Tensor,
    bias: Tensor | None,
) -> Tensor:
    factor = op.factor if isinstance(op, kernel.AttendOp) else op.scale.value.data
    scores = factor * (query @ key.mT)
    if bias is not None:
        scores = scores + bias
    if op.causal:
        is_ahead = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(is_ahead, -torch.inf)
    return scores


def attention(
    op: ge.AttentionOp | kernel.AttendOp,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    scores = _scores(op, query, key, bias)
    is_fully_masked = scores.isneginf().all(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(is_fully_masked, 0)
    # A fully masked row's log-sum-exp is 0, as in PyTorch, so exp(score - it) is 0 and not NaN.
    log_sum_exp = scores.logsumexp(-1).masked_fill(scores.isposinf().any(-1), torch.nan)
    return weights @ value, log_sum_exp.masked_fill(is_fully_masked[..., 0], 0)


def _attention_gradient(
    op: ge.AttentionGradientOp,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    slope: Tensor,
    log_sum_exp: Tensor,
    drift: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    # No weight is over 1, however differently the forward pass has rounded a large score.
    weights = (_scores(op, query, key, bias) - log_sum_exp[..., None]).clamp(max=0).exp()
    if op.wanted.data == "value":
        return weights.mT @ slope
    slopes: Tensor = op.scale.value.data * weights * (slope @ value.mT - drift[..., None])
    return slopes @ key if op.wanted.data == "query" else slopes.mT @ query


def _check_range(op: ge.IndexedMoveOp, picks: Tensor, axis: int, size: int) -> None:
    outside = picks[(picks < 0) | (picks >= size)]
    if outside.numel():
        message = f"index {int(outside[0])} is out of range for axis {axis} of size {size}"
        raise IndexOutOfRange(message, where=where(op), hint="check the tensor of indices")
