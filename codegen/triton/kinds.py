"""The loops of each kind of kernel."""

import math
from collections.abc import Iterator, Mapping, Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import f32, i8
from xdsl.ir import Attribute, SSAValue

from transroad.codegen.triton import scalars
from transroad.codegen.triton.body import Body
from transroad.codegen.triton.descriptors import Descriptor
from transroad.codegen.triton.indexer import Tile, shape
from transroad.codegen.triton.prelude import COMBINERS
from transroad.codegen.triton.writer import conjunction
from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.kernel.gpu_schedules import FlashAttention, TiledGemv

LOG2_E = math.log2(math.e)

_Attending = kernel.AttendOp | kernel.AttendGradientOp


def write(body: Body, schedule: kernel.Schedule) -> None:
    if isinstance(schedule, FlashAttention):
        is_forward = body.func.kind is kernel.KernelKind.attention
        (attention if is_forward else attention_gradient)(body, schedule)
        return
    if isinstance(schedule, TiledGemv):
        gemv(body)
        return
    writers = {
        kernel.KernelKind.pointwise: pointwise,
        kernel.KernelKind.reduction: reduction,
        kernel.KernelKind.contraction: contraction,
    }
    writers[body.func.kind](body)


def pointwise(body: Body) -> None:
    axes = body.indexer.grid.axes
    with body.indexer.loop(axes[0].name):  # only a deterministic schedule has a loop
        store_all(body, tuple(axis.name for axis in axes))


def reduction(body: Body) -> None:
    """One loop for each round of dependent reductions, and one for what is stored along it.

    A row that fits a block needs no loop, so its loads are shared and stay in registers.
    """
    tile, pending = ("row", "r"), body.func.find(kernel.RowReduceOp)
    if not body.indexer.is_looped("r"):  # so that all loads are in flight together
        loads = filter(body.is_ready, body.func.find(kernel.LoadOp))
        body.evaluate(tile, *(op.result for op in loads))
    while ready := [op for op in pending if body.is_ready(op)]:
        _reduce(body, tile, ready)
        pending = [op for op in pending if op not in ready]
    stores = body.func.find(kernel.StoreOp)
    per_term = [op for op in stores if "r" in body.along(op)]
    if not body.indexer.is_looped("r") or not (per_term or body.has_checks_along("r")):
        store_all(body, tile)
        return
    last = body.stores(tile, [op for op in stores if op not in per_term])
    with body.indexer.loop("r"):
        body.code.write(*body.stores(tile, per_term))
    body.code.write(*last)


def contraction(body: Body, described: Mapping[SSAValue, Descriptor] = {}) -> None:
    code, (op,) = body.code, body.func.find(kernel.ContractOp)
    body.report(("m", "n"))
    total = code.names.fresh(op.result.name_hint or "product")
    code.write(f"{total} = tl.zeros({shape(('m', 'n'))}, {scalars.triton_type(op.result.type)})")
    with body.indexer.loop("k") as start:
        starts = {axis: body.indexer.start_of_block(axis) or "0" for axis in "mn"} | {"k": start}
        lhs, rhs = (
            described[x].load(tile, starts) if described else body.filled(tile, x, "k")
            for x, tile in ((op.lhs, ("m", "k")), (op.rhs, ("k", "n")))
        )
        code.write(f"{total} = {dot(lhs, rhs, total, op.lhs.type, tf32=op.tf32 is not None)}")
    body.anchors[op.result] = total
    store_all(body, ("m", "n"))


def gemv(body: Body) -> None:
    """Each thread keeps sums of its own, which meet only after the loop."""
    code, (op,) = body.code, body.func.find(kernel.ContractOp)
    body.report(("m", "n"))
    sums = code.names.fresh("sums")
    code.write(f"{sums} = tl.zeros({shape(('n', 'k'))}, tl.float32)")
    with body.indexer.loop("k"):
        operands = body.filled(("m", "k"), op.lhs, "k"), body.filled(("n", "k"), op.rhs, "k")
        lhs, rhs = (x if op.lhs.type == f32 else f"{x}.to(tl.float32)" for x in operands)
        code.write(f"{sums} = tl.fma({lhs}, {rhs}, {sums})")
    text = f"tl.sum({sums}, 1)[None, :]"
    body.anchors[op.result] = code.let(op.result.name_hint or "product", text)
    store_all(body, ("m", "n"))


def attention(body: Body, schedule: FlashAttention) -> None:
    """Online softmax: each block of keys rescales the running sums to the new peak score."""
    code, (op,) = body.code, body.func.find(kernel.AttendOp)
    body.report(("m", "n"))
    hints = "peak", "total", "mixed", "new_peak", "shift", "weights", "decay"
    peak, total, mixed, new_peak, shift, weights, decay = map(code.names.fresh, hints)
    # Scores are kept in base 2, except with a bias: the least float would overflow to -inf.
    unit, to_base_2 = (1.0, f" * {LOG2_E}") if op.bias else (LOG2_E, "")
    code.write(
        f'{peak} = tl.full([BLOCK_M], float("-inf"), tl.float32)',
        f"{total} = tl.zeros([BLOCK_M], tl.float32)",
        f"{mixed} = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)",
    )
    for order in _loops(body, op, schedule, "<="):
        scores = _scores(body, op, _dots(body, "scores", op.query, op.key, "k"), unit, order)
        code.write(
            f"{new_peak} = tl.maximum({peak}, tl.max({scores}, 1))",
            f'{shift} = tl.where({new_peak} == float("-inf"), 0.0, {new_peak})',
            f"{weights} = tl.exp2(({scores} - {shift}[:, None]){to_base_2})",
            f"{decay} = tl.exp2(({peak} - {shift}){to_base_2})",
            f"{total} = {total} * {decay} + tl.sum({weights}, 1)",
            f"{peak} = {new_peak}",
        )
        value = body.filled(("j", "n"), op.value, "j")
        narrowed = weights if op.value.type == f32 else f"{weights}.to({value}.dtype)"
        decayed = f"{mixed} * {decay}[:, None]"
        code.write(f"{mixed} = {dot(narrowed, value, decayed, op.value.type)}")
    scale = code.let("scale", f"tl.where({total} == 0.0, 0.0, 1.0 / {total})")
    body.anchors[op.result] = code.let("attended", f"{mixed} * {scale}[:, None]")
    if op.log_sum_exp:
        natural = peak if op.bias else f"{peak} * {math.log(2)}"
        text = f"tl.where({total} == 0.0, 0.0, {natural} + tl.log({total}))[:, None]"
        body.anchors[op.log_sum_exp] = code.let("log_sum_exp", text)
    store_all(body, ("m", "n"))


def attention_gradient(body: Body, schedule: FlashAttention) -> None:
    """A program alone sums its rows, over all of `j`, so there are no atomics."""
    code, (op,) = body.code, body.func.find(kernel.AttendGradientOp)
    body.report(("m", "n"))
    total, weights = map(code.names.fresh, ("gradient", "weights"))
    code.write(f"{total} = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)")
    for order in _loops(body, op, schedule, "<=" if op.has_queries_as_rows else ">="):
        scores = _scores(body, op, _dots(body, "scores", op.own, op.other, "k"), 1.0, order)
        # No weight is over 1, however differently the forward pass has rounded a large score.
        exponent = f"minimum({scores} - {_in_float32(body, op.log_sum_exp)}, 0.0)"
        code.write(f"{weights} = tl.exp2({exponent} * {LOG2_E})")
        if op.slopes:
            slopes = _dots(body, "slopes", op.slopes.lhs, op.slopes.rhs, "v")
            code.write(f"{weights} *= {slopes} - {_in_float32(body, op.slopes.drift)}")
        terms = body.filled(("j", "n"), op.terms, "j")
        narrowed = weights if op.terms.type == f32 else f"{weights}.to({terms}.dtype)"
        code.write(f"{total} = {dot(narrowed, terms, total, op.terms.type)}")
    body.anchors[op.result] = total
    store_all(body, ("m", "n"))


def _loops(
    body: Body, op: _Attending, schedule: FlashAttention, order: str
) -> Iterator[str | None]:
    """Opens each loop over `j` in turn, and gives `order` if that one needs the causal mask.

    Under `causal`, a pair is seen where `j` and `m` are in this `order`.
    """
    indexer = body.indexer
    start, end = indexer.start_of_block("m"), indexer.end_of_block("m")
    is_peeled = schedule.peeled and start and indexer.is_looped("j")
    loops: list[tuple[str | None, str | None, str | None]]
    if not op.causal or body.has_checks_along("j"):
        loops = [(None, _reach(body, op), order if op.causal else None)]
    elif not is_peeled:
        loops = [(None, end, order) if order == "<=" else (start, None, order)]
    elif order == "<=":
        loops = [(None, f"{start} // BLOCK_J * BLOCK_J", None), (start, end, order)]
    else:
        loops = [(start, end, order), (f"({end} + BLOCK_J - 1)", None, None)]
    for first, stop, mask in loops:
        with indexer.loop("j", stop, first=first):
            yield mask


def _reach(body: Body, op: _Attending) -> str | None:
    """Where the keys that the bias shows end, if that is cheap to find out.

    So padding and a cache's unused slots cost one number each, and no key or value.
    """
    code, indexer, tile = body.code, body.indexer, ("m", "j")
    if not op.bias or not indexer.is_looped("j") or body.has_checks_along("j"):
        return None
    along = body.func.accesses().along[op.bias]
    if "j" not in along or "m" in along:
        return None
    reach = code.names.fresh("reach")
    code.write(f"{reach} = tl.zeros([1, BLOCK_J], tl.int32)")
    with indexer.loop("j"):
        bias = body.evaluate(tile, op.bias)[op.bias]
        seen = conjunction([*indexer.masks(tile, {"j"}), f'({bias} != float("-inf"))'])
        code.write(f"{reach} = tl.where({seen}, (j[None, :] + 1).to(tl.int32), {reach})")
    return code.let("keys", f"tl.max(tl.max({reach}, 1), 0)")


def _dots(body: Body, hint: str, lhs: SSAValue, rhs: SSAValue, axis: str) -> str:
    """The sums over `axis` of the products of each row `m` with each of a block of `j`."""
    code, total = body.code, body.code.names.fresh(hint)
    if is_looped := body.indexer.is_looped(axis):
        code.write(f"{total} = tl.zeros([BLOCK_M, BLOCK_J], tl.float32)")
    with body.indexer.loop(axis):
        left, right = body.filled(("m", axis), lhs, axis), body.filled(("j", axis), rhs, axis)
        product = dot(left, f"tl.trans({right})", total if is_looped else None, lhs.type)
        code.write(f"{total} = {product}")
    return total


def _scores(body: Body, op: _Attending, scores: str, unit: float, order: str | None) -> str:
    """Turns products into scores, with -inf where a key is not seen.

    With an `order`, it is seen only where `j` and `m` are in it.
    """
    code, tile = body.code, ("m", "j")
    scaled = f"{scores} * {scalars.literal(op.factor * unit, f32)}"
    body.report(tile)
    if op.bias:
        scaled += f" + {_in_float32(body, op.bias)}"
    code.write(f"{scores} = {scaled}")
    causal = [f"j[None, :] {order} m[:, None]"] if order else []
    if seen := body.indexer.masks(tile, {"j"}) + causal:
        code.write(f'{scores} = tl.where({conjunction(seen)}, {scores}, float("-inf"))')
    return scores


def _in_float32(body: Body, value: SSAValue) -> str:
    """A value that broadcasts to a tile of scores."""
    name = body.evaluate(("m", "j"), value)[value]
    return name if value.type == f32 else f"{name}.to(tl.float32)"


def dot(lhs: str, rhs: str, total: str | None, type: Attribute, tf32: bool = False) -> str:
    """Full float32 is three TF32 products, of each operand's high and low halves."""
    if tf32 and type == f32:
        lhs, rhs = f"round_to_tf32({lhs})", f"round_to_tf32({rhs})"
    arguments = [lhs, rhs, total] if total else [lhs, rhs]
    if type == i8:
        arguments.append("out_dtype=tl.int32")
    if type == f32:
        arguments.append(f'input_precision="{"tf32" if tf32 else "tf32x3"}"')
    return f"tl.dot({', '.join(arguments)})"


def _reduce(body: Body, tile: Tile, ops: list[kernel.RowReduceOp]) -> None:
    code, is_looped = body.code, body.indexer.is_looped("r")
    body.report(tile)
    partial = {}
    for op in ops if is_looped else ():
        partial[op] = code.names.fresh(f"partial_{op.combiner.data}")
        start, type = scalars.literal(_identity(op), f32), scalars.triton_type(op.result.type)
        code.write(f"{partial[op]} = tl.full({shape(tile)}, {start}, {type})")
    with body.indexer.loop("r"):
        for op in ops:
            if is_looped and (factors := _factors(body, op)):
                names = body.evaluate(tile, *factors)
                lhs, rhs = (names[x] for x in factors)
                code.write(f"{partial[op]} = tl.fma({lhs}, {rhs}, {partial[op]})")
                continue
            source = body.filled(tile, op.source, "r", _identity(op))
            if not is_looped:
                partial[op] = source
            elif op.combiner.data == "sum":
                code.write(f"{partial[op]} += {source}")
            else:
                code.write(
                    f"{partial[op]} = {COMBINERS[op.combiner.data]}({partial[op]}, {source})"
                )
    for op in ops:
        if op.combiner.data == "sum":
            text = f"tl.sum({partial[op]}, 1, keep_dims=True)"
            if dtype_of(op.result.type).bits < 32:  # tl.sum widens them
                text += f".to({scalars.triton_type(op.result.type)})"
        else:  # tl.max and tl.min would drop NaN
            text = f"tl.reduce({partial[op]}, 1, {COMBINERS[op.combiner.data]}, keep_dims=True)"
        body.anchors[op.result] = code.let(op.result.name_hint or f"row_{op.combiner.data}", text)


def _factors(body: Body, op: kernel.RowReduceOp) -> Sequence[SSAValue]:
    """Those of each term of a sum, if a fused multiply-add can take them with no mask."""
    product = op.source.owner
    is_plain = not body.indexer.grid["r"].is_ragged and not body.has_checks_along("r")
    is_sum = op.combiner.data == "sum" and op.result.type == f32
    return product.operands if is_plain and is_sum and isinstance(product, arith.MulfOp) else ()


def _identity(op: kernel.RowReduceOp) -> float:
    least, greatest = dtype_of(op.result.type).limits
    return {"sum": 0, "product": 1, "max": least, "min": greatest}[op.combiner.data]


def store_all(body: Body, tile: Tile) -> None:
    body.code.write(*body.stores(tile, body.func.find(kernel.StoreOp)))
