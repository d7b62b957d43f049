"""How a matmul's operands lie in memory."""

from xdsl.dialects.builtin import f32
from xdsl.ir import Attribute, SSAValue

from transroad.codegen.native.algorithms.point import sources
from transroad.codegen.native.llvm.builder import LANE
from transroad.dialects import kernel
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

SHORTEST_RUN = 8
"""Shorter runs are packed, since each costs an address for every row of the tile."""


def lies_in_panels(function: kernel.FuncOp, value: SSAValue, width: int, group: int = 1) -> bool:
    """Whether each panel of a right operand is one run of memory, and the last is there in full.

    In it, a `group` of rows is interleaved.
    """
    load, domain = value.owner, function.domain
    if not isinstance(load, kernel.LoadOp) or load.inputs:
        return False
    member = var("member") if group > 1 else 0
    place = {"n": var("n") * width + LANE, "k": var("k") * group + member}
    within = substitute(load.offset, place, {str(LANE): width, str(member): group})
    start = substitute(within, {"k": 0, str(LANE): 0, str(member): 0})
    ends = {axis: domain[axis] - 1 for axis in function.axes_named("d")}
    last = substitute(start, ends | {"n": ceil_div(domain["n"], width) - 1})
    assert isinstance(load.buffer.type, kernel.BufferType)
    is_padded = is_nonnegative(load.buffer.type.span.data[0] - last - domain["k"] * width)
    is_rising = not _divisions(start) and all(c > 0 for c in terms(start).values())
    return within == start + (var("k") * width + LANE) * group + member and is_rising and is_padded


def lies_in_rows(function: kernel.FuncOp, value: SSAValue) -> bool:
    """Whether a right operand is `[N][K]`, with nothing between its rows."""
    load = value.owner
    if not isinstance(load, kernel.LoadOp) or load.inputs:
        return False
    return load.offset - substitute(load.offset, {"n": 0}) == var("n") * function.domain["k"]


def taps_inside(function: kernel.FuncOp, value: SSAValue, lanes: int) -> tuple[int, int] | None:
    """The channels and taps in each stretch of `k`, if `value` is a filter as PyTorch stores it.

    In the sum, the channel changes fastest. In memory, the tap does.
    """
    load = value.owner
    if not isinstance(load, kernel.LoadOp) or load.inputs or value.type != f32:
        return None
    start = substitute(load.offset, {"k": 0})
    taps = substitute(load.offset, {"k": 1}) - start
    periods = {atom.denominator for atom in _divisions(load.offset) if "k" in atom.variables}
    channels = min((n for n in periods if isinstance(n, int)), default=0)
    if not isinstance(taps, int) or taps < 2 or not channels or channels * taps % lanes:
        return None
    depth, tap, channel = function.domain["k"], var("tap"), var("channel")
    stretch = var("k") * channels * taps if depth != channels * taps else 0
    place, extents = stretch + tap * channels + channel, {"tap": taps, "channel": channels}
    is_so = substitute(load.offset, {"k": place}, extents) == start + stretch + channel * taps + tap
    return (channels, taps) if is_so and depth % (channels * taps) == 0 else None


def run_of(
    function: kernel.FuncOp, value: SSAValue, type: Attribute = f32
) -> tuple[Size, int] | None:
    """The longest stretch of `k` along which a left operand is all zeros, or of `type` at one step.

    That is a row or a column of a matrix, and the channels of one tap of a convolution.
    """
    load, depth = value.owner, function.domain["k"]
    if not isinstance(load, kernel.LoadOp) or load.indices or value.type != type:
        return None
    masks = list(sources(load.inputs))
    conditions = [x for op in masks if isinstance(op, kernel.WithinOp) for x in op.expressions]
    if not all(isinstance(op, kernel.WithinOp) for op in masks):
        return None
    if not masks and (step := _step_along(load.offset, "k")):
        return depth, step
    divisions = [atom for x in (load.offset, *conditions) for atom in _divisions(x)]
    periods = {atom.denominator for atom in divisions if "k" in atom.variables} | {depth}
    for run in sorted(
        (n for n in periods if isinstance(n, int) and n >= SHORTEST_RUN), reverse=True
    ):
        place, extents = {"k": var("k") * run + LANE}, {str(LANE): run}
        steady = [substitute(x, place, extents) for x in conditions]
        step = _step_along(substitute(load.offset, place, extents), str(LANE))
        is_even = step == 1 or (step and not masks)
        if is_even and depth % run == 0 and str(LANE) not in variables(*steady):
            return run, step
    return None


def _step_along(offset: Size, axis: str) -> int:
    """By how much `offset` moves with each step along `axis`, or 0 if that varies."""
    step = terms(offset).get((axis,), 0)
    return 0 if axis in variables(offset - step * var(axis)) else step


def _divisions(size: Size) -> list[Division]:
    own = [atom for monomial in terms(size) for atom in monomial if isinstance(atom, Division)]
    return own + [inner for atom in own for inner in _divisions(atom.numerator)]
