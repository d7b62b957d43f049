"""Writes a group as scalar code, by asking each root for its element at a point of the domain.

Views vanish here: each only changes the index that is asked for, until a load turns it into an
offset. The body still speaks of the graph's symbols, and of axes `d0, d1, ...` of every kind.
"""

import itertools
from collections.abc import Mapping, Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import StringAttr, f32, i1, i64
from xdsl.ir import Attribute, Operation, SSAValue

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.kernel import BufferType, scalar_type
from transroad.support.dtypes import DType
from transroad.support.errors import InternalError
from transroad.support.index import (
    Index,
    Size,
    axes,
    by_axis,
    ceil_div,
    denominators,
    is_at_least,
    is_within,
    simplify,
    substitute,
    var,
    variables,
)
from transroad.transforms.analysis.effects import is_computed
from transroad.transforms.fusion.groups import FusionGroup
from transroad.transforms.fusion.roots import Anchor, is_free
from transroad.transforms.fusion.scalar import ScalarBuilder
from transroad.transforms.simplification.folding import constant

Mask = SSAValue | None


def _parts_of(mask: Mask) -> list[SSAValue]:
    """It, and the masks that must hold for it to."""
    if mask is None:
        return []
    if isinstance(op := mask.owner, arith.AndIOp):
        return [mask, *_parts_of(op.lhs), *_parts_of(op.rhs)]
    return [mask, *_parts_of(op.mask if isinstance(op, kernel.WithinOp | kernel.CheckOp) else None)]


class _NeedsSteps(Exception):
    """The rows of a mix follow an axis of the domain, in steps of some length."""


def build_body(
    group: FusionGroup, outputs: Sequence[SSAValue], roots: set[SSAValue]
) -> "KernelBody":
    steps: dict[str, int] = {}
    while True:
        try:
            return KernelBody(group, outputs, roots, steps)
        except _NeedsSteps as need:
            steps.update([need.args])


class KernelBody:
    """The body of `group`, which stores `outputs` and loads the other `roots`.

    On an axis that has `steps`, a point of the domain stands for so many elements.
    """

    def __init__(
        self,
        group: FusionGroup,
        outputs: Sequence[SSAValue],
        roots: set[SSAValue],
        steps: Mapping[str, int],
    ):
        self.group, self.outputs, self.roots, self._steps = group, outputs, roots, steps
        self.code = ScalarBuilder()
        sizes = by_axis(group.shape)
        self.extents = sizes | {axis: ceil_div(sizes[axis], n) for axis, n in steps.items()}
        self.inputs: dict[SSAValue, SSAValue] = {}
        """Each tensor that is loaded, with its buffer."""
        self.ops: dict[Operation, None] = {group.op: None}
        """The ops whose work it does."""
        self._members: dict[SSAValue, SSAValue] = {}
        self._elements: dict[tuple[SSAValue, Index, Mask], SSAValue] = {}
        self._loaded: dict[SSAValue, str] = {}
        """Scalars that serve as indices, with their names in index expressions."""
        if isinstance(group.op, ge.ScatterOp):
            self._scatter(group.op)
            return
        points = [self._point(x, sizes) for x in itertools.product(*map(range, steps.values()))]
        for output in outputs:
            buffer = self._buffer(output)
            for members, place, mask in points:
                offset = spec_of(output).offset(self._moved(group.members[output], place))
                store = self._indexed(kernel.StoreOp, [buffer, members[output]], [], [offset], mask)
                self.code.insert(store)

    def _point(
        self, offsets: Sequence[int], sizes: Mapping[str, Size]
    ) -> tuple[Mapping[SSAValue, SSAValue], Mapping[str, Size], Mask]:
        """The members at these offsets within the steps, their place, and whether that exists."""
        pairs = zip(self._steps.items(), offsets, strict=True)
        place, mask = {axis: var(axis) * n + offset for (axis, n), offset in pairs}, None
        for axis, position in place.items():
            if not is_within(position, sizes[axis], self.extents):
                within = self._indexed(kernel.WithinOp, [], [i1], [position, sizes[axis]], mask)
                mask = self.code.value(within)
        self._members = {}
        for member, index in self.group.members.items():
            if member not in self._members:
                self._compute_member(member, self._moved(index, place), mask)
        return self._members, place, mask

    def _moved(self, index: Index, place: Mapping[str, Size]) -> Index:
        return tuple(substitute(i, place, self.extents) for i in index) if place else index

    def _compute_member(self, member: SSAValue, index: Index, mask: Mask) -> None:
        op = member.owner
        assert isinstance(op, Operation)
        self.ops[op] = None
        if isinstance(op, ge.ReduceOp):
            results = [self._reduce(op)]
        elif isinstance(op, ge.ContractionOp):
            results = [self._contract(op, index)]
        elif isinstance(op, ge.AttentionOp):
            results = self._attend(op, index)
        elif isinstance(op, ge.AttentionGradientOp):
            results = [self._attend_gradient(op, index)]
        else:
            results = [self._compute(op, index, mask)]
        self._members.update(zip(op.results, results, strict=True))

    def element(self, value: SSAValue, index: Index, mask: Mask = None) -> SSAValue:
        """`value[index]`. Where `mask` is false, the index may lie outside and is not used."""
        if value in self._members:
            return self._members[value]
        index = tuple(simplify(coordinate, self.extents) for coordinate in index)
        if mask is not None and self._is_inside(value, index):
            mask = None  # which would make it vary along the mask's axes
        if (key := (value, index, mask)) not in self._elements:
            if is_computed(value.owner) and value not in self.roots:
                assert isinstance(value.owner, Operation)
                self._elements[key] = self._compute(value.owner, index, mask)
            else:
                self._elements[key] = self._load(value, index, mask)
        return self._elements[key]

    def _is_inside(self, value: SSAValue, index: Index) -> bool:
        return all(map(self._is_below, index, spec_of(value).shape))

    def _is_below(self, position: Size, size: Size) -> bool:
        """Under a mask, a size that divides may be zero, and its remainder then lies outside."""
        is_defined = all(is_at_least(x, 1) for x in denominators(position))
        return is_defined and is_within(position, size, self.extents)

    def _compute(self, op: Operation, index: Index, mask: Mask) -> SSAValue:
        outer, self.code.location = self.code.location, op.location
        match op:
            case ge.ConstantOp():
                result = self.code.constant(op.number, spec_of(op.result).dtype)
            case ge.IndexOp():
                at = [substitute(op.expression, by_axis(index))]
                result = self.code.value(self._indexed(kernel.ApplyOp, [], [i64], at, None))
            case ge.ViewOp():
                result = self.element(op.source, op.source_index(index), mask)
            case ge.ConcatOp():
                result = self._concat(op, index, mask)
            case ge.WindowOp():
                result = self._window(op, index, mask)
            case ge.MixOp():
                result = self._mix(op, index, mask)
            case ge.GatherOp():
                result = self._gather(op, index, mask)
            case ge.DecodeOp():
                result = self._decode(op, index, mask)
            case ge.ElementwiseOp():
                operands = [self.element(operand, index, mask) for operand in op.operands]
                if isinstance(op, ge.DivOp | ge.RemOp) and not op.dtype.is_float:
                    operands[1] = self._nonzero(op, operands[1], mask)
                result = self.code.elementwise(op, operands)
            case _:
                raise InternalError(f"{op.name} has no scalar form")
        self.code.location = outer
        if not is_free(op):
            self.ops[op] = None
        result.name_hint = result.name_hint or op.results[0].name_hint
        return result

    def _buffer(self, tensor: SSAValue) -> SSAValue:
        block = self.code.block
        buffer = block.insert_arg(BufferType.of(spec_of(tensor)), len(block.args))
        buffer.name_hint = tensor.name_hint
        return buffer

    def _load(self, tensor: SSAValue, index: Index, mask: Mask) -> SSAValue:
        if tensor not in self.inputs:
            self.inputs[tensor] = self._buffer(tensor)
        spec, buffer = spec_of(tensor), self.inputs[tensor]
        types, at = [scalar_type(spec.dtype)], [spec.offset(index)]
        return self.code.value(self._indexed(kernel.LoadOp, [buffer], types, at, mask))

    def _concat(self, op: ge.ConcatOp, index: Index, mask: Mask) -> SSAValue:
        result = self.code.constant(0, spec_of(op.result).dtype)
        position = index[op.axis]
        for part in op.parts:
            length = spec_of(part).shape[op.axis]
            at = (*index[: op.axis], position, *index[op.axis + 1 :])
            if is_within(position, length, self.extents):
                return self.element(part, at, mask)
            within = self._indexed(kernel.WithinOp, [], [i1], [position, length], mask)
            inside = self.code.value(within)
            result = self.code.select(inside, self.element(part, at, inside), result)
            position -= length
        return result

    def _mix(self, op: ge.MixOp, index: Index, mask: Mask) -> SSAValue:
        code, rows = self.code, op.rows
        index = tuple(simplify(coordinate, self.extents) for coordinate in index)
        if self._is_inside(op.result, index):
            mask = None  # so that all rows share their terms

        def combined(weights: Sequence[int]) -> SSAValue:
            places = ((*index[: op.axis], at, *index[op.axis + 1 :]) for at in range(len(weights)))
            pairs = zip(weights, places, strict=True)
            return code.weighted([(w, self.element(op.source, at, mask)) for w, at in pairs if w])

        if isinstance(row := index[op.axis], int):
            return combined(rows[row % len(rows)])
        is_pointwise = self.group.reduced is None and not isinstance(self.group.op, Anchor)
        for axis in (
            variables(row) & self.extents.keys() - self._steps.keys() if is_pointwise else ()
        ):
            if row in (var(axis), var(axis) % len(rows)):
                raise _NeedsSteps(axis, len(rows))
        result = combined(rows[0])
        for number, weights in enumerate(rows[1:], 1):
            is_it = code.value(self._indexed(kernel.WithinOp, [], [i1], [row - number, 1], None))
            result = code.select(is_it, combined(weights), result)
        return result

    def _decode(self, op: ge.DecodeOp, index: Index, mask: Mask) -> SSAValue:
        *row, position = index
        per_byte, group = op.format.per_byte, (*row, position // op.group.value.data)
        if spec_of(op.scales).shape[-1] == 1:
            group = (*row, 0)
        operands = [self.element(op.codes, (*row, position // per_byte), mask)]
        for x in (op.scales, op.zero_points):
            found = self.element(x, group, mask)
            operands.append(self.code.cast(found, spec_of(x).dtype, DType.float32))
        if per_byte > 1:
            half = self._indexed(kernel.ApplyOp, [], [i64], [position % per_byte], None)
            operands.append(self.code.value(half))
        self.code.location = op.location
        properties = {"format": op.format_name, "rounds_activations": op.rounds_activations}
        decoded = self.code.value(kernel.DecodeCodeOp.of(operands, [f32], **properties))
        return self.code.cast(decoded, DType.float32, spec_of(op.result).dtype)

    def _window(self, op: ge.WindowOp, index: Index, mask: Mask) -> SSAValue:
        source, inside = spec_of(op.source), mask
        place = tuple(substitute(x, by_axis(index), self.extents) for x in op.at.data)
        own = by_axis(spec_of(op.result).shape)
        for entry, position, size in zip(op.at.data, place, source.shape, strict=True):
            if not is_within(entry, size, own):
                within = self._indexed(kernel.WithinOp, [], [i1], [position, size], inside)
                inside = self.code.value(within)
        found = self.element(op.source, place, inside)
        is_masked = isinstance(found.owner, kernel.LoadOp) and inside in _parts_of(found.owner.mask)
        is_zeroed = is_masked and str(op.number) in ("0", "0.0")
        if inside is None or inside is mask or is_zeroed:
            return found
        return self.code.select(inside, found, self.code.constant(op.number, source.dtype))

    def _locate(self, op: ge.IndexedMoveOp, index: Index, mask: Mask) -> tuple[Index, Mask]:
        """The place in the table for the picked element at `index`, and whether it exists."""
        picked = [self._as_index(self.element(tensor, index, mask)) for tensor in op.indices]
        # Indices that exist everywhere are checked everywhere, and so outside the mask's loops.
        is_apart = bool(picked) and all(self._repeats_an_element(x, index) for x in op.indices)
        passes = None if is_apart else mask
        for name, axis in zip(picked, op.indexed_axes, strict=True):
            passes = self._check("index", name, spec_of(op.table).shape[axis], passes)
        if is_apart and mask and passes:
            passes = self.code.value(arith.AndIOp(mask, passes))
        names = by_axis(index) | by_axis(picked, "i")
        return tuple(substitute(x, names) for x in op.at.data), passes

    def _repeats_an_element(self, value: SSAValue, index: Index) -> bool:
        """Whether `index` can lie outside only on axes that are broadcast."""
        if not isinstance(op := value.owner, ge.BroadcastOp):
            return self._is_inside(value, index)
        pairs = zip(index, spec_of(value).shape, strict=True)
        has_elements = all(is_at_least(size, 1) or self._is_below(x, size) for x, size in pairs)
        return has_elements and self._repeats_an_element(op.source, op.source_index(index))

    def _scatter(self, op: ge.ScatterOp) -> None:
        self.code.location, index = op.location, axes(len(self.extents))
        update, (place, mask) = self.element(op.updates, index), self._locate(op, index, None)
        operands, offset = [self._buffer(op.result), update], spec_of(op.result).offset(place)
        how = {"accumulate": op.accumulate, "combiner": op.combiner}
        self.code.insert(self._indexed(kernel.StoreOp, operands, [], [offset], mask, **how))

    def _gather(self, op: ge.GatherOp, index: Index, mask: Mask) -> SSAValue:
        place, mask = self._locate(op, index, mask)
        found = self.element(op.source, place, mask)
        if op.indices and mask is not None and not mask.uses:  # a source that needs no load
            return self.code.select(mask, found, self.code.constant(0, spec_of(op.result).dtype))
        return found

    def _nonzero(self, op: ge.BinaryOp, divisor: SSAValue, mask: Mask) -> SSAValue:
        """The divisor, or 1 where it is 0, which is then reported."""
        if constant(op.rhs):
            return divisor
        is_nonzero = self.code.cast(divisor, op.dtype, DType.bool)
        flag = self._as_index(self.code.cast(is_nonzero, DType.bool, DType.int64))
        is_fine = self._check("division", flag - 1, 1, mask)
        return self.code.select(is_fine, divisor, self.code.constant(1, op.dtype))

    def _check(self, fault: str, index: Size, end: Size, mask: Mask) -> SSAValue:
        check = self._indexed(kernel.CheckOp, [], [i1], [index, end], mask, fault=StringAttr(fault))
        return self.code.value(check)

    def _as_index(self, scalar: SSAValue) -> Size:
        return var(self._loaded.setdefault(scalar, f"i{len(self._loaded)}"))

    def _indexed(
        self,
        kind: type[kernel.IndexedOp],
        operands: Sequence[SSAValue],
        types: Sequence[Attribute],
        at: Sequence[Size],
        mask: Mask,
        **properties: Attribute | None,
    ) -> Operation:
        """An op with index expressions, which numbers the loaded indices that it uses from 0."""
        mentioned = variables(*at)
        used = {name: scalar for scalar, name in self._loaded.items() if name in mentioned}
        names = dict(zip(used, axes(len(used), "i"), strict=True))
        expressions = tuple(simplify(substitute(x, names), self.extents) for x in at)
        inputs = [*operands, *used.values(), *([] if mask is None else [mask])]
        return kind.of(inputs, types, at=SizesAttr(expressions), **properties)

    def _new_axis(self, extent: Size) -> Size:
        self.extents[name := f"d{len(self.extents)}"] = extent
        return var(name)

    def _reduce(self, op: ge.ReduceOp) -> SSAValue:
        dtype, source = spec_of(op.result).dtype, self.element(op.source, self.group.sources[op])
        wide = self.code.cast(source, dtype, dtype.arithmetic)
        combiner = StringAttr(op.name.removeprefix("ge."))
        self.code.location = op.location
        total = self.code.value(kernel.RowReduceOp.of([wide], [wide.type], combiner=combiner))
        if isinstance(op, ge.MaxOp) and dtype is DType.bool:
            # The max of nothing is the least int32, which would count as true.
            total = self.code.value(arith.MaxSIOp(total, self.code.constant(0, dtype.arithmetic)))
        return self.code.cast(total, dtype.arithmetic, dtype)

    def _contract(self, op: ge.ContractionOp, index: Index) -> SSAValue:
        *batch, m, n = index
        matrix = [self._pick(op, *batch)] if isinstance(op, ge.GatherMatmulOp) else batch
        k = self._new_axis(spec_of(op.lhs).shape[-1])
        operands = self.element(op.lhs, (*batch, m, k)), self.element(op.rhs, (*matrix, k, n))
        self.code.location = op.location
        dtype = spec_of(op.result).dtype
        contract = kernel.ContractOp.of(operands, [scalar_type(dtype.arithmetic)], tf32=op.tf32)
        return self.code.cast(self.code.value(contract), dtype.arithmetic, dtype)

    def _pick(self, op: ge.GatherMatmulOp, position: Size) -> Size:
        """It is clamped, so that loads need no mask."""
        code, last = self.code, spec_of(op.rhs).shape[0] - 1
        if isinstance(last, int):
            most = code.constant(last, DType.int64)
        else:
            most = code.value(self._indexed(kernel.ApplyOp, [], [i64], [last], None))
        found = self.element(op.picks, (position,))
        positive = code.value(arith.MaxSIOp(found, code.constant(0, DType.int64)))
        return self._as_index(code.value(arith.MinSIOp(positive, most)))

    def _attend(self, op: ge.AttentionOp, index: Index) -> list[SSAValue]:
        *batch, m, n = index
        keys, features = spec_of(op.key).shape[-2:]
        k, j = self._new_axis(features), self._new_axis(keys)
        places = zip(op.operands, ((m, k), (j, k), (j, n), (m, j)), strict=False)
        operands = [self.element(operand, (*batch, *place)) for operand, place in places]
        self.code.location = op.location
        attend = kernel.AttendOp.of(operands, [f32] * len(op.results), **op.properties)
        result, *others = self.code.insert(attend).results
        return [self.code.cast(result, DType.float32, spec_of(op.result).dtype), *others]

    def _attend_gradient(self, op: ge.AttentionGradientOp, index: Index) -> SSAValue:
        """The three gradients are one sum, in which queries and keys take turns as the rows."""
        *batch, m, n = index
        wanted, of_queries, of_keys = op.wanted.data, (op.query, op.slope), (op.key, op.value)
        sides = (of_queries, of_keys) if wanted == "query" else (of_keys, of_queries)
        (own, lhs), (other, rhs) = sides
        length, features = spec_of(other).shape[-2:]
        k, j = self._new_axis(features), self._new_axis(length)
        query, key = (m, j) if wanted == "query" else (j, m)
        terms = op.slope if wanted == "value" else other
        places: list[tuple[SSAValue, Index]] = [(own, (m, k)), (other, (j, k)), (terms, (j, n))]
        places.append((op.log_sum_exp, (query,)))
        if wanted != "value":
            v = self._new_axis(spec_of(op.value).shape[-1])
            places += [(lhs, (m, v)), (rhs, (j, v)), (op.drift, (query,))]
        if op.bias:
            places.append((op.bias, (query, key)))
        operands = [self.element(operand, (*batch, *place)) for operand, place in places]
        self.code.location = op.location
        total = self.code.value(kernel.AttendGradientOp.of(operands, [f32], **op.properties))
        if wanted != "value":
            scale = self.code.constant(op.scale.value.data, DType.float32)
            total = self.code.value(arith.MulfOp(total, scale))
        return self.code.cast(total, DType.float32, spec_of(op.result).dtype)
