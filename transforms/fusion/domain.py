"""Gives a traced body the simplest axes, and makes it a kernel that knows nothing of its graph.

Axes are split where offsets divide them, ordered as memory is, and merged where memory runs on.
So two kernels that do the same to differently shaped tensors come out equal.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from xdsl.dialects import arith
from xdsl.ir import Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from transroad.dialects import ge, kernel
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.kernel.access import stored_operand
from transroad.support.index import (
    Division,
    Size,
    axes,
    evaluate,
    substitute,
    terms,
    var,
    variables,
)
from transroad.support.layout import TensorSpec
from transroad.support.target import WORD_BYTES
from transroad.transforms.fusion.body import KernelBody

WORD_TERMS = (2, WORD_BYTES, 2 * WORD_BYTES)
"""How many codes a byte or a word may hold."""


def finish(
    body: KernelBody, name: str, size_hints: Mapping[str, int]
) -> tuple[kernel.FuncOp, SizesAttr]:
    """The kernel, and the sizes to call it with."""
    block = body.code.block
    for op in reversed(list(block.ops)):
        if isinstance(op, arith.ConstantOp) and not op.result.uses:
            block.erase_op(op)
    domain = _Domain(body, size_hints)
    domain.split()
    domain.order()
    domain.merge()
    kind, names = domain.kind, domain.final_names()
    spans = {b: b.type.span.data[0] for b in block.args if isinstance(b.type, kernel.BufferType)}
    everything = [*domain.extents.values(), *spans.values(), *domain.expressions()]
    symbols = list(
        dict.fromkeys(s for x in everything for s in sorted(variables(x) & {*size_hints}))
    )
    sizes = dict(zip(symbols, axes(len(symbols), "s"), strict=True))
    domain.substitute({old: var(new) for old, new in names.items()} | sizes, None)
    for buffer, span in spans.items():
        assert isinstance(buffer.type, kernel.BufferType)
        if not isinstance(span, int):
            Rewriter.replace_value_with_new_type(buffer, buffer.type.with_sizes(sizes))
    extents = {new: substitute(domain.extents[old], sizes) for old, new in names.items()}
    if kind is kernel.KernelKind.reduction:
        extents.setdefault("r0", 1)
    values = [size_hints[symbol] for symbol in symbols]
    function = kernel.FuncOp.of(name, kind, extents, values, len(body.inputs), Region(block))
    function.location = body.group.op.location
    _state_panels(function, [spec_of(tensor) for tensor in body.inputs])
    return function, SizesAttr(tuple(map(var, symbols)))


def _state_panels(function: kernel.FuncOp, inputs: Sequence[TensorSpec]) -> None:
    """A packed right operand's buffer says so, unless a view of it has broken the panels up."""
    for op in function.find(kernel.ContractOp):
        if not isinstance(load := stored_operand(op.rhs).owner, kernel.LoadOp):
            continue
        panels = _panels_of(inputs[function.buffers.index(load.buffer)])
        if panels and function.accesses().is_in_panels(op.rhs, panels):
            assert isinstance(load.buffer.type, kernel.BufferType)
            Rewriter.replace_value_with_new_type(load.buffer, load.buffer.type.in_panels(panels))


def _panels_of(spec: TensorSpec) -> kernel.Panels | None:
    """The tiles at the inner end of its layout are the panel's columns, and then any rows."""
    if not spec.is_tiled:
        return None
    *_, outer, inner = spec.tiling.pieces
    if outer.is_inner and inner.is_inner:
        return kernel.Panels(outer.tile, inner.tile)
    return kernel.Panels(inner.tile) if inner.is_inner else None


def _moves_bytes_in_words(tensor: SSAValue) -> bool:
    spec = spec_of(tensor)
    panels = _panels_of(spec) if spec.dtype.bits == 8 else None
    return panels is not None and panels.interleave == WORD_BYTES


class _Domain:
    def __init__(self, body: KernelBody, size_hints: Mapping[str, int]):
        self.size_hints, self.extents = size_hints, dict(body.extents)
        self.ops = [op for op in body.code.block.ops if isinstance(op, kernel.IndexedOp)]
        self._has_bytes = any(map(_moves_bytes_in_words, [*body.inputs, *body.outputs])) or any(
            isinstance(op, kernel.DecodeCodeOp) for op in body.code.block.ops
        )
        self.kind, named = _kind(body.group.op, body.group.reduced is not None)
        names, count = list(self.extents), len(self.extents) - len(named)
        self.named = dict(zip(names[count:], named, strict=True))
        """The axes of a contraction or attention, which stay as they are."""
        free = [name for name in names[:count] if self.extents[name] != 1]
        reduced = body.group.reduced or frozenset()
        self.runs = {
            "d": [name for name in free if name not in reduced],
            "r": [name for name in free if name in reduced],
        }

    def expressions(self) -> Iterator[Size]:
        return (expression for op in self.ops for expression in op.expressions)

    def substitute(self, values: Mapping[str, Size], extents: Mapping[str, Size] | None) -> None:
        for op in self.ops:
            op.at = SizesAttr(tuple(substitute(x, values, extents) for x in op.expressions))

    def split(self) -> None:
        """`x floordiv 16` and `x mod 16` become two axes, if 16 divides the extent."""
        for run in self.runs.values():
            while found := next(self._divisions(run), None):
                outer, factor = found
                inner = f"d{len(self.extents)}"
                self.extents[outer], self.extents[inner] = self.extents[outer] // factor, factor
                run.insert(run.index(outer) + 1, inner)
                self.substitute({outer: var(outer) * factor + var(inner)}, self.extents)

    def _divisions(self, run: list[str]) -> Iterator[tuple[str, Size]]:
        # To split off the few bytes of a word would leave a vector's other lanes empty.
        for atom in (a for x in self.expressions() for monomial in terms(x) for a in monomial):
            if self._has_bytes and isinstance(atom, Division) and atom.denominator in WORD_TERMS:
                continue
            if isinstance(atom, Division) and (name := str(atom.numerator)) in run:
                extent = self.extents[name]
                if extent not in (0, atom.denominator) and extent % atom.denominator == 0:
                    yield name, atom.denominator

    def order(self) -> None:
        """Follow the first store that moves along all axes of a run, or else the first load."""
        accesses = [op for op in self.ops if isinstance(op, kernel.AccessOp)]
        accesses.sort(key=lambda op: isinstance(op, kernel.LoadOp))
        for run in self.runs.values():
            offsets = (op.offset for op in accesses if variables(op.offset) >= set(run))
            offset = next(offsets, 0)
            origin = dict.fromkeys(variables(offset), 0) | dict(self.size_hints)
            start = evaluate(offset, origin)
            strides = {name: abs(evaluate(offset, origin | {name: 1}) - start) for name in run}
            run.sort(key=strides.__getitem__, reverse=True)

    def merge(self) -> None:
        for run in self.runs.values():
            for outer, inner in list(pairwise(run)):
                joined = {outer: 0, inner: var(outer) * self.extents[inner] + var(inner)}
                if all(substitute(x, joined) == x for x in self.expressions()):
                    self.extents[inner] *= self.extents[outer]
                    self.substitute({outer: 0}, None)
                    run.remove(outer)

    def final_names(self) -> dict[str, str]:
        runs = self.runs.items()
        return {x: f"{letter}{i}" for letter, run in runs for i, x in enumerate(run)} | self.named


def _kind(first: Operation, has_reduction: bool) -> tuple[kernel.KernelKind, str]:
    """A kernel's kind, and the names of its last axes."""
    if isinstance(first, ge.ContractionOp):
        return kernel.KernelKind.contraction, "mnk"
    if isinstance(first, ge.AttentionOp):
        return kernel.KernelKind.attention, "mnkj"
    if isinstance(first, ge.AttentionGradientOp):
        names = "mnkj" if first.wanted.data == "value" else "mnkjv"
        return kernel.KernelKind.attention_gradient, names
    return kernel.KernelKind.reduction if has_reduction else kernel.KernelKind.pointwise, ""
