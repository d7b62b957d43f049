"""`tune=True`: measures what the cost models only estimate, and keeps the results in the cache."""

from collections import Counter
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.rewriter import Rewriter

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import spec_of
from transroad.dialects.fingerprint import fingerprint
from transroad.dialects.ge.graph import GraphBuilder
from transroad.runtime.tensors.forms import TORCH_DTYPES
from transroad.support.index import evaluate
from transroad.support.library_call import LibraryCall, Reference
from transroad.support.utils import jobs
from transroad.transforms.driver import apply_patterns, builder_before, replace_value
from transroad.transforms.pipeline import lowering_passes
from transroad.transforms.running import run_passes

if TYPE_CHECKING:
    from transroad.engine.compiling import CompilingEngine

GAIN = 0.97
"""Against noise, the model's choice stands unless another takes under this share of its time."""
CALL_SECONDS, BYTES_PER_SECOND = 30e-6, 1e12
"""A library call ends a segment, and its result is read and written again by the epilogue."""


def choose_tiles(engine: "CompilingEngine", module: ModuleOp) -> None:
    """All kernels try their next choice together, so that each meets the caches as it will."""
    kernels = kernel.kernels(module)
    counts = {name: engine.choices(x) for name, x in kernels.items()}

    @cache
    def times() -> list[Counter[str]]:
        trial, totals = module.clone(), []
        jobs.finish()
        for choice in range(max(counts.values())):
            for name, function in kernel.kernels(trial).items():
                function.choice = choice if choice < counts[name] else 0
            total = Counter[str]()
            for row in engine.benchmark(trial):
                total[row.name] += round(row.duration * 1e9)
            totals.append(total)
        return totals

    def best(name: str) -> bytes:
        own = [total[name] for total in times()[: counts[name]]]
        return b"%d" % (own.index(min(own)) if min(own) < GAIN * own[0] else 0)

    keys = {
        name: f"tiles {engine.target} {engine.device.context()} {fingerprint(function)}"
        for name, function in kernels.items()
        if counts[name] > 1
    }
    for name, key in keys.items():
        kernels[name].choice = int(engine.cache.remember(key, partial(best, name)))


def choose_library(engine: "CompilingEngine", module: ModuleOp) -> None:
    """Gives the vendor's library the plain matmuls that it makes faster."""
    size_hints = ge.size_hints(module)
    for op in [x for x in module.walk() if isinstance(x, ge.MatmulOp)]:
        a, b, c = map(spec_of, (op.lhs, op.rhs, op.result))
        view = op.rhs.owner
        operands = [op.lhs, view.source if isinstance(view, ge.TransposeOp) else op.rhs]
        if c.rank != 2 or c.dtype is not a.dtype or any(spec_of(x).is_tiled for x in operands):
            continue
        is_transposed = operands[1] is not op.rhs
        shapes = [[evaluate(n, size_hints) for n in spec_of(x).shape] for x in operands]
        case = TORCH_DTYPES[b.dtype], shapes, is_transposed, op.tf32 is not None
        measure = partial(_library_wins, engine, *case)
        if engine.cache.remember(f"library {engine.target} {case}", measure) == b"yes":
            call = LibraryCall([Reference("tensor", 0), Reference("tensor", 1)])
            product = builder_before(op).emit(
                ge.LibraryOp,
                [*map(builder_before(op).wrap, operands)],
                c.laid_out(None),
                operator=StringAttr("aten.linear.default" if is_transposed else "aten.mm.default"),
                arguments=StringAttr(call.to_json()),
            )
            replace_value(op.result, product)
            Rewriter.erase_op(op)
    apply_patterns(module, [])


def _library_wins(
    engine: "CompilingEngine",
    dtype: torch.dtype,
    shapes: list[list[int]],
    is_transposed: bool,
    tf32: bool,
) -> bytes:
    graph = GraphBuilder()
    a, b = (graph.input("x", dtype, shape) for shape in shapes)
    module = graph.finish(a.matmul(b.T if is_transposed else b, tf32=tf32))
    run_passes(module, lowering_passes())
    ours = sum(row.duration for row in engine.benchmark(module))
    x, y = (torch.ones(shape, dtype=dtype, device=engine.place) for shape in shapes)
    work = partial(torch.mm, x, y.T if is_transposed else y)
    theirs = min(engine.device.seconds(work) for _ in range(5))
    theirs += CALL_SECONDS + 2 * work().nbytes / BYTES_PER_SECOND
    return b"yes" if theirs < ours else b"no"
