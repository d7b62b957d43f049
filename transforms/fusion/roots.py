"""Finds the roots: values that are computed once. All others are computed where they are used."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from operator import is_not

from xdsl.ir import Block, Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.syntax import stream_label
from transroad.support.dtypes import holds_exactly
from transroad.support.index import axes, denominators, is_at_least
from transroad.transforms.analysis.effects import is_computed
from transroad.transforms.fusion.masks import computed_masks
from transroad.transforms.fusion.rematerialization import rematerialize

Anchor = ge.ReduceOp | ge.MatrixOp | ge.ScatterOp
"""Ops that give a kernel its kind and its domain."""

MAX_DEPTH = 48
"""Longer chains of ops are cut, which bounds recursion."""

FEW_REPEATS = 16
"""Values that are read only so often are not worth a place in memory."""


def is_free(op: Operation | Block) -> bool:
    """Whether to repeat `op` costs no more than to load its result. Codes are fewer bytes."""
    if isinstance(op, ge.CastOp):
        return holds_exactly(spec_of(op.result).dtype, op.dtype)
    return isinstance(op, ge.ViewOp | ge.WindowOp | ge.ConstantOp | ge.IndexOp | ge.DecodeOp)


def find_roots(block: Block) -> set[SSAValue]:
    roots = {value for op in block.ops for value in _demanded(op) if is_computed(value.owner)}
    roots.update(_narrowed_products(block))
    demanded, masks = set(roots), computed_masks(block)
    # For each value, the one op that decides where it is evaluated, or None if there are several.
    place: dict[SSAValue, Operation | None] = {}
    depth: dict[SSAValue, int] = {}
    fenced: set[Operation] = set()
    for op in reversed(block.ops):
        if isinstance(op, ge.FenceOp):
            fenced = set(takewhile(partial(is_not, op), reversed(block.ops)))
        if not is_computed(op) or not any(r in place or r in roots for r in op.results):
            continue
        result = op.results[0]
        is_repeated = place.get(result, op) is None or (bool(fenced) and _reaches(result, fenced))
        if isinstance(op, Anchor) or depth.get(result, 0) >= MAX_DEPTH:
            roots.update(op.results)
        elif (is_repeated and not is_free(op) and op not in masks) or _is_elsewhere(op):
            roots.add(result)
        own, level = (op, 0) if result in roots else (place[result], depth[result])
        for operand in op.operands:
            here = _place_of(op, operand, own)
            place[operand] = here if place.get(operand, here) is here else None
            depth[operand] = max(depth.get(operand, 0), level + 1)
    rematerialize(block, roots, demanded)
    _keep_mixes_pointwise(block, roots)
    return roots


def _narrowed_products(block: Block) -> Iterator[SSAValue]:
    """The bytes or 16-bit floats that a product's epilogue gives. Its sums take four bytes each."""
    of_integers: set[SSAValue] = set()
    of_floats: set[SSAValue] = set()
    for op in block.ops:
        if isinstance(op, ge.MatmulOp):
            (of_floats if spec_of(op.result).dtype.is_float else of_integers).add(op.result)
        elif isinstance(op, ge.ElementwiseOp | ge.BijectiveViewOp):
            dtype = spec_of(op.result).dtype
            narrows = isinstance(op, ge.CastOp) and op.dtype.bits > dtype.bits
            if of_integers & {*op.operands}:
                of_integers.add(op.result)
                if narrows and dtype.bits == 8:
                    yield op.result
            elif of_floats & {*op.operands}:
                if narrows and dtype.is_float and dtype.bits == 16:
                    yield op.result
                elif dtype.bits == 32:
                    of_floats.add(op.result)


def _keep_mixes_pointwise(block: Block, roots: set[SSAValue]) -> None:
    """Only a pointwise kernel can compute all the rows of a mix at once."""
    mixed: set[SSAValue] = set()
    for op in block.ops:
        inlined = mixed.intersection(op.operands) - roots
        if isinstance(op, Anchor):
            roots |= inlined
        elif isinstance(op, ge.MixOp) or (inlined and is_computed(op)):
            mixed.add(op.results[0])


def _reaches(value: SSAValue, ops: set[Operation]) -> bool:
    """Whether one of `ops` uses `value`, or a view of it."""
    users = (use.operation for use in value.uses)
    return any(op in ops or (is_free(op) and _reaches(op.results[0], ops)) for op in users)


def _is_elsewhere(op: Operation) -> bool:
    """Whether `op` does work on another stream than some op that uses it."""
    does_work = not is_free(op) or (isinstance(op, ge.TransdataOp) and stream_label(op))
    labels = (stream_label(use.operation) for use in op.results[0].uses)
    return bool(does_work) and any(label != stream_label(op) for label in labels)


def _demanded(op: Operation) -> Iterator[SSAValue]:
    """The values that `op` needs to find in memory."""
    if not is_computed(op):
        yield from op.operands
    elif isinstance(op, ge.MatrixOp):
        # Each element is read many times, and tensor cores are fed best by plain loads.
        count = 4 if isinstance(op, ge.AttentionGradientOp) else 3
        for stored in map(_stored_form, op.operands[:count]):
            if not isinstance(op, ge.ContractionOp) or not isinstance(stored.owner, ge.DecodeOp):
                yield stored
    elif isinstance(op, ge.DecodeOp):
        stored_forms = map(_stored_form, op.operands)
        yield from (x for x in stored_forms if not isinstance(x.owner, ge.ConstantOp))
    elif isinstance(op, ge.WindowOp):
        source = _stored_form(op.source) if _only_pads(op) else _under_repeats(op.source)
        if not isinstance(source.owner, ge.IndexOp | ge.ConstantOp):
            yield source
    elif isinstance(op, ge.BroadcastOp):
        is_arithmetic = any(isinstance(use.operation, ge.ElementwiseOp) for use in op.result.uses)
        source = narrow = _under_repeats(op.source)
        if isinstance(cast := source.owner, ge.CastOp) and is_free(cast):
            narrow = _under_repeats(cast.source)
        if is_arithmetic and isinstance(narrow.owner, ge.TransdataOp):
            yield narrow
        elif is_arithmetic and is_computed(source.owner) and _interleaves_repeats(op):
            yield op.source
    elif isinstance(op, ge.ScatterOp):
        yield op.base
        # A kernel that looked elements up in the base could not also write there in place.
        if any(isinstance(use.operation, ge.GatherOp) for use in op.base.uses):
            yield op.updates


def _interleaves_repeats(op: ge.BroadcastOp) -> bool:
    """Whether it spreads few values whose index has a division, as a group's over its channels.

    That would cut the axis of the channels in two, each too short for a vector.
    """
    if not isinstance(view := op.source.owner, ge.ReshapeOp):
        return False
    if not isinstance(inner := view.source.owner, ge.BroadcastOp):
        return False
    index = inner.source_index(view.source_index(axes(spec_of(op.source).rank)))
    is_few = not is_at_least(FEW_REPEATS * spec_of(op.source).numel, spec_of(op.result).numel)
    return is_few and any(map(denominators, index))


def _only_pads(op: ge.WindowOp) -> bool:
    """Whether it reads each element once at most, so that it may convert the layout too."""
    own = axes(spec_of(op.result).rank)
    shifts = (place - axis for place, axis in zip(op.at.data, own, strict=False))
    return len(own) == len(op.at.data) and all(isinstance(x, int) for x in shifts)


def _stored_form(value: SSAValue) -> SSAValue:
    """What lies under the views. A conversion counts unless it starts from memory."""
    converted = None
    while isinstance(view := value.owner, ge.ViewOp):
        if converted is None and isinstance(view, ge.TransdataOp):
            converted = value
        value = view.source
    if isinstance(view, ge.WindowOp) and converted is None:
        return _under_repeats(view.source)
    return converted if converted is not None and is_computed(value.owner) else value


def _under_repeats(value: SSAValue) -> SSAValue:
    """A window or a broadcast reads each element many times, so here every conversion counts."""
    while isinstance(view := value.owner, ge.ViewOp) and not isinstance(view, ge.TransdataOp):
        value = view.source
    return value


def _place_of(op: Operation, operand: SSAValue, own: Operation | None) -> Operation | None:
    repeats = isinstance(op, ge.BroadcastOp | ge.WindowOp | ge.MatrixOp)
    if own is None or repeats or (isinstance(op, ge.GatherOp) and operand is op.source):
        return None
    if isinstance(op, ge.ConcatOp) and list(op.parts).count(operand) > 1:
        return None
    return own if isinstance(op, ge.ElementwiseOp | ge.GatherOp | ge.TransdataOp) else op
