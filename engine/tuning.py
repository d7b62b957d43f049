"""`tune=True`: measures what the cost models only estimate, and keeps the results in the cache."""

from collections import Counter
from functools import cache, partial
from typing import Protocol

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import spec_of
from transroad.dialects.fingerprint import fingerprint
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.graph import GraphBuilder
from transroad.engine.cache import DiskCache
from transroad.runtime.devices.base import Device
from transroad.runtime.profiling import Row
from transroad.runtime.tensors.forms import TORCH_DTYPES
from transroad.support.index import evaluate
from transroad.support.target import Target
from transroad.transforms.algorithms.call_vendor import (
    call_vendor,
    replaceable_products,
    vendor_call,
)
from transroad.transforms.driver import (
    apply_patterns_once,
    remove_dead_ops,
)
from transroad.transforms.pipeline import lowering_passes, scheduler_for
from transroad.transforms.running import run_passes

GAIN = 0.97
"""Against noise, the model's choice stands unless another takes under this share of its time."""
CALL_SECONDS, BYTES_PER_SECOND = 30e-6, 1e12
"""A library call ends a segment, and its result is read and written again by the epilogue."""


class Bench(Protocol):
    """What the tuner needs of an engine."""

    place: torch.device
    device: Device
    cache: DiskCache

    @property
    def target(self) -> Target: ...

    def benchmark(self, module: ModuleOp) -> list[Row]: ...


def choose_schedules(engine: Bench, module: ModuleOp) -> None:
    """All kernels try their next candidate together, so that each meets the caches as it will."""
    kernels, scheduler = kernel.kernels(module), scheduler_for(engine.target)
    candidates = {name: [x.schedules, *scheduler.alternatives(x)] for name, x in kernels.items()}

    @cache
    def times() -> list[Counter[str]]:
        trial, rounds = module.clone(), []
        for number in range(max(map(len, candidates.values()))):
            for name, function in kernel.kernels(trial).items():
                own = candidates[name]
                function.schedules = own[number if number < len(own) else 0]
            total = Counter[str]()
            for row in engine.benchmark(trial):
                total[row.name] += round(row.duration * 1e9)
            rounds.append(total)
        return rounds

    def best(name: str) -> bytes:
        own = [total[name] for total in times()[: len(candidates[name])]]
        return b"%d" % (own.index(min(own)) if min(own) < GAIN * own[0] else 0)

    for name, function in kernels.items():
        if len(candidates[name]) > 1:
            key = f"schedules {engine.target} {engine.device.context()} {fingerprint(function)}"
            function.schedules = candidates[name][
                int(engine.cache.remember(key, partial(best, name)))
            ]


def choose_library(engine: Bench, module: ModuleOp) -> None:
    """Gives the vendor's library the plain matmuls that it makes faster."""
    size_hints = ge.size_hints(module)

    def wins(op: ge.MatmulOp) -> bool:
        specs = [*map(spec_of, _untransposed(op))]
        shapes = [[evaluate(n, size_hints) for n in spec.shape] for spec in specs]
        is_transposed = isinstance(op.rhs.owner, ge.TransposeOp)
        case = TORCH_DTYPES[specs[0].dtype], shapes, is_transposed, op.tf32 is not None
        measure = partial(_library_wins, engine, *case)
        return engine.cache.remember(f"library {engine.target} {case}", measure) == b"yes"

    def call_library(op: ge.MatmulOp, build: Builder) -> Value | None:
        """Whatever its prologue and its epilogue, which then are kernels of their own."""
        operands, result = _untransposed(op), spec_of(op.result)
        specs = map(spec_of, operands)
        if op not in others or any(x.is_tiled or x.dtype is not result.dtype for x in specs):
            return None
        operator = "mm" if operands[1] is op.rhs else "linear"
        return vendor_call(build, operator, operands, result.laid_out(None)) if wins(op) else None

    call_vendor(module, wins)
    others = set(replaceable_products(module))
    apply_patterns_once(module, [call_library])
    remove_dead_ops(module)


def _untransposed(op: ge.MatmulOp) -> list[SSAValue]:
    view = op.rhs.owner
    return [op.lhs, view.source if isinstance(view, ge.TransposeOp) else op.rhs]


def _library_wins(
    engine: Bench,
    dtype: torch.dtype,
    shapes: list[list[int]],
    is_transposed: bool,
    tf32: bool,
) -> bytes:
    graph = GraphBuilder()
    a, b = (graph.input("x", dtype, shape) for shape in shapes)
    module = graph.finish(a.matmul(b.T if is_transposed else b, tf32=tf32))
    run_passes(module, lowering_passes(engine.target))
    ours = sum(row.duration for row in engine.benchmark(module))
    x, y = (torch.ones(shape, dtype=dtype, device=engine.place) for shape in shapes)
    work = partial(torch.mm, x, y.T if is_transposed else y)
    theirs = min(engine.device.seconds(work) for _ in range(5))
    theirs += CALL_SECONDS + 2 * work().nbytes / BYTES_PER_SECOND
    return b"yes" if theirs < ours else b"no"
