"""A kernel's scalar body, spelled out over whole tiles."""

from collections.abc import Iterable, Mapping, Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import i1, i64
from xdsl.ir import Operation, SSAValue

from transroad.codegen.triton import prelude, scalars
from transroad.codegen.triton.indexer import Indexer, Named, Tile, shape
from transroad.codegen.triton.writer import conjunction, grouped
from transroad.dialects import kernel
from transroad.dialects.attributes import dtype_of
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import variables

STATUS = "status_ptr"
_Anchor = kernel.RowReduceOp | kernel.MatrixOp


class Body:
    """Writes the ops behind a value when it is asked for.

    Reductions, contractions and attention are left to the caller, who puts their results in
    `anchors`.
    """

    def __init__(self, func: kernel.FuncOp, indexer: Indexer):
        self.func, self.indexer, self.code = func, indexer, indexer.code
        self.anchors: dict[SSAValue, str] = {}
        self.pointers = {b: self.code.names.fresh(f"{self._stem(b)}_ptr") for b in func.buffers}
        self._expressions = {
            op: [indexer.grid.flattened(expression) for expression in op.expressions]
            for op in func.find(kernel.IndexedOp)
        }
        self._along = dict.fromkeys(func.buffers, frozenset[str]())
        self._trace_dependence()
        self._unreported = {op: n for n, op in enumerate(func.find(kernel.CheckOp), start=1)}

    def along(self, op: Operation) -> frozenset[str]:
        """The axes of the tile along which `op`'s result or effect varies."""
        if isinstance(op, kernel.StoreOp) and op.accumulate:
            return self.indexer.blocked  # every point adds, even the same value to the same place
        expressions = self._expressions[op] if isinstance(op, kernel.IndexedOp) else ()
        own = variables(*expressions) & self.indexer.blocked
        return own.union(*(self._along[operand] for operand in op.operands))

    def needs(self, values: Iterable[SSAValue]) -> list[Operation]:
        """The ops behind `values` in order, back to the nearest anchors."""
        wanted, found = set(values), []
        for op in reversed(self.func.body.block.ops):
            if not wanted.isdisjoint(op.results):
                found.append(op)
                wanted.update(() if isinstance(op, _Anchor) else op.operands)
        return found[::-1]

    def is_ready(self, op: Operation) -> bool:
        """Whether every anchor that the operands of `op` need has been computed."""
        anchors = (other for other in self.needs(op.operands) if isinstance(other, _Anchor))
        return all(anchor.results[0] in self.anchors for anchor in anchors)

    def evaluate(self, tile: Tile, *values: SSAValue) -> dict[SSAValue, str]:
        """Names for `values`, each of which broadcasts to `tile`."""
        names = dict(self.anchors)

        def operand(op: Operation, position: int) -> str:
            return scalars.inline_literal(op, position) or name(op.operands[position])

        def name(value: SSAValue) -> str:
            if value not in names:  # a constant, which gets a line only if it cannot be a literal
                assert isinstance(value.owner, arith.ConstantOp)
                text = scalars.spell(value.owner, ())
                names[value] = self.code.let(value.name_hint or "constant", text)
            return names[value]

        for op in self.needs(values):
            if isinstance(op, _Anchor | arith.ConstantOp):
                continue
            (result,) = op.results
            if isinstance(op, kernel.IndexedOp):
                inputs = {v: name(v) for v in op.operands[op.FIXED_OPERANDS :]}
                text = self._indexed(op, tile, inputs)
            else:
                text = scalars.spell(op, [operand(op, n) for n in range(len(op.operands))])
            hint = self._stem(op.buffer) if isinstance(op, kernel.LoadOp) else op.name.split(".")[1]
            names[result] = self.code.let(result.name_hint or hint, text, self._along[result])
        return {value: name(value) for value in values}

    def filled(self, tile: Tile, value: SSAValue, axis: str, fill: float = 0) -> str:
        """`value` over all of `tile`, with `fill` in the lanes past the end of `axis`."""
        self.report(tile)
        text, along = self.evaluate(tile, value)[value], self._along[value]
        is_filled = fill == 0 and axis in along and _is_loaded(value)
        fill = float(fill) if dtype_of(value.type).is_float else fill
        # A mask also spreads a lone row: Triton 3.9 cannot pipeline its broadcast for sm_80.
        for edge in [x for x in tile if x not in along or (x == axis and not is_filled)]:
            if masks := self.indexer.masks(tile, {edge}):
                other = self.code.let("padding", scalars.constant(fill, value.type))
                along |= {edge}
                text = self.code.let("padded", f"tl.where({masks[0]}, {text}, {other})", along)
        if along != set(tile):
            text = self.code.let("spread", f"tl.broadcast_to({text}, {shape(tile)})", along)
        return text

    def stores(self, tile: Tile, ops: Sequence[kernel.StoreOp]) -> list[str]:
        """Evaluates what `ops` need, and gives the lines that then store it."""
        self.report(tile)
        names = self.evaluate(tile, *(value for op in ops for value in op.operands[1:]))
        lines = [self._store(op, tile, names) for op in ops if not _is_empty(op.buffer)]
        # Several warps may load an element that only one of them stores.
        return ["tl.debug_barrier()", *lines] if lines and self.func.in_place else lines

    def _store(self, op: kernel.StoreOp, tile: Tile, names: Mapping[SSAValue, str]) -> str:
        address = self._address(op, tile, names)
        arguments = f"{address}, {names[op.value]}{_masked(self._conditions(op, tile, names))}"
        if op.combiner:  # its schedule is serial, and the barrier keeps a warp's threads in step
            mask = _masked(self._conditions(op, tile, names))
            old, new = f"tl.load({address}{mask})", names[op.value]
            combined = f"{prelude.COMBINERS[op.combiner.data]}({old}, {new})"
            return f"tl.store({address}, {combined}{mask}); tl.debug_barrier()"
        if op.accumulate:
            return f'tl.atomic_add({arguments}, sem="relaxed")'
        return f"tl.store({arguments})"

    def report(self, tile: Tile) -> None:
        """Has each check that lies in `tile` write its number to the status word if it fails."""
        for op in list(self._unreported):
            along = self.along(op)
            if along <= self.indexer.defined(tile) and self.is_ready(op):
                names = self.evaluate(tile, op.result, *op.operands)
                failed = [f"~{names[op.result]}", *self._conditions(op, tile, names)]
                status = _spread(STATUS, tile, frozenset(), along)
                self.code.write(f"tl.store({status}, {self._unreported.pop(op)}{_masked(failed)})")

    def has_checks_along(self, axis: str) -> bool:
        return any(axis in self.along(op) for op in self._unreported)

    def finish(self) -> None:
        for op in self._unreported:
            hint = "check each index where it is loaded, along the axes of one operand"
            message = f"no tile covers a check along {', '.join(sorted(self.along(op)))}"
            raise Error(message, where=where(op), hint=hint)

    def _indexed(self, op: kernel.IndexedOp, tile: Tile, names: Mapping[SSAValue, str]) -> str:
        if isinstance(op, kernel.LoadOp):
            if _is_empty(op.buffer):
                return self._zeros(op, tile)
            conditions = self._conditions(op, tile, names)
            other = ", other=0" if conditions else ""
            return f"tl.load({self._address(op, tile, names)}{_masked(conditions)}{other})"
        loaded, sizes = self._loaded(op, names), self._expressions[op]
        index, *ends = (self.indexer.spell(size, tile, loaded) for size in sizes)
        mask = [names[op.mask]] if op.mask else []
        match sizes:
            case [int(value)]:
                text = scalars.constant(value, i64)
            case [_]:
                text = f"{grouped(index)}.to(tl.int64)"
            case [int(value), int(end)]:
                text = conjunction([scalars.constant(int(0 <= value < end), i1), *mask])
            case _:
                is_signed = self.indexer.may_be_negative(sizes[0], loaded)
                above = [f"{index} >= 0"] if is_signed else []
                text = conjunction([*above, f"{index} < {ends[0]}", *mask])
        text = f"tl.where({mask[0]}, {text}, 0)" if mask and not ends else text
        used = frozenset().union(*(self.indexer.along(size, loaded) for size in sizes))
        return _spread(
            text, tile, used | (self._along[op.mask] if op.mask else used), self.along(op)
        )

    def _zeros(self, op: kernel.LoadOp, tile: Tile) -> str:
        return _spread(scalars.constant(0, op.result.type), tile, frozenset(), self.along(op))

    def _address(self, op: kernel.AccessOp, tile: Tile, names: Mapping[SSAValue, str]) -> str:
        (offset,), loaded = self._expressions[op], self._loaded(op, names)
        address = self.pointers[op.buffer]
        if offset != 0:
            address += f" + {grouped(self.indexer.spell(offset, tile, loaded))}"
        return _spread(address, tile, self.indexer.along(offset, loaded), self.along(op))

    def _conditions(
        self, op: kernel.IndexedOp, tile: Tile, names: Mapping[SSAValue, str]
    ) -> list[str]:
        """When `op` takes effect: inside the domain, and under its mask."""
        return [*self.indexer.masks(tile, self.along(op)), *([names[op.mask]] if op.mask else [])]

    def _loaded(self, op: kernel.IndexedOp, names: Mapping[SSAValue, str]) -> dict[str, Named]:
        return {index: Named(names[v], self._along[v]) for index, v in op.indices.items()}

    def _trace_dependence(self) -> None:
        kept = frozenset(axis.name for axis in self.indexer.grid.parallel if axis.block)
        for op in self.func.body.block.ops:
            along = kept if isinstance(op, _Anchor) else self.along(op)
            self._along.update(dict.fromkeys(op.results, along))
            if isinstance(op, kernel.AttendOp) and op.log_sum_exp:
                self._along[op.log_sum_exp] = kept - {"n"}

    def _stem(self, buffer: SSAValue) -> str:
        return buffer.name_hint or ("output" if buffer in self.func.outputs else "source")


def _is_loaded(value: SSAValue) -> bool:
    """Whether `value` is zero wherever a load's mask is false."""
    while isinstance(value.owner, arith.ExtFOp | arith.TruncFOp):
        value = value.owner.operands[0]
    return isinstance(value.owner, kernel.LoadOp)


def _is_empty(buffer: SSAValue) -> bool:
    assert isinstance(buffer.type, kernel.BufferType)
    return buffer.type.span.data[0] == 0


def _spread(text: str, tile: Tile, has: frozenset[str], needs: frozenset[str]) -> str:
    return text if has >= needs else f"tl.broadcast_to({text}, {shape(tile, needs)})"


def _masked(conditions: Sequence[str]) -> str:
    return f", mask={conjunction(conditions)}" if conditions else ""
