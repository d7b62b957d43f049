"""Products with a quantized right operand, whose codes and scales are loaded once for each tile."""

from xdsl.dialects import arith
from xdsl.dialects.builtin import bf16, f32, i8
from xdsl.ir import Operation, SSAValue

from transroad.codegen.triton import kinds, ptx, scalars
from transroad.codegen.triton.body import Body
from transroad.codegen.triton.indexer import Named, Tile
from transroad.codegen.triton.writer import conjunction, grouped
from transroad.dialects import kernel
from transroad.dialects.kernel.access import codes_of, loads_of
from transroad.dialects.kernel.gpu_schedules import (
    THREAD_TERMS,
    CodeMatmul,
    QuantizedMatmul,
    TiledDecodingGemv,
)
from transroad.support.encoding import CodeFormat
from transroad.support.index import ceil_div, substitute, var, variables

_TILE = ("n", "k")
"""Codes and scales are held as a linear layer's weight is stored."""
_ALONG_K = frozenset("k")


def write(body: Body, schedule: CodeMatmul | TiledDecodingGemv, uses_ptx: bool) -> None:
    body.report(("m", "n"))
    if isinstance(schedule, TiledDecodingGemv):
        _RowProduct(body, schedule).write(uses_ptx)
    elif isinstance(schedule, QuantizedMatmul):
        _QuantizedProduct(body, schedule).write()
    else:
        _DecodingProduct(body, schedule).write()
    kinds.store_all(body, ("m", "n"))


class _Product:
    def __init__(self, body: Body, schedule: CodeMatmul | TiledDecodingGemv):
        self.body, self.code, self.schedule = body, body.code, schedule
        (self.op,) = body.func.find(kernel.ContractOp)
        codes = codes_of(self.op.rhs)
        assert codes and codes.decode
        self.decode, self.format = codes.decode, codes.format
        self.zero_point = _constant(self.decode.zero_point)
        self.groups = schedule.k // schedule.kc

    def let(self, hint: str, text: str) -> str:
        return self.code.let(hint, text, _ALONG_K)

    def zeros(self, shape: str) -> str:
        total = self.code.names.fresh(self.op.result.name_hint or "product")
        self.code.write(f"{total} = tl.zeros([{shape}], tl.float32)")
        return total

    def activations(self) -> str:
        """They are zero past the end of `k`, so it does not matter what codes are there."""
        return self.body.filled(("m", "k"), self.op.lhs, "k")

    def codes(self, start: str) -> str:
        """`[n, k]`, with a byte for each."""
        tile = self._loaded(self.decode.byte, start, self.format.per_byte, "codes")
        if not loads_of(self.decode.byte):  # they are all one constant
            shape = f"[BLOCK_N, {self.schedule.k // self.format.per_byte}]"
            tile = self.let("codes", f"tl.broadcast_to({tile}, {shape})")
        if self.format.per_byte == 2:
            return self.let("unpacked", f"tl.interleave({', '.join(_halves(tile, self.format))})")
        return tile

    def per_group(self, value: SSAValue, start: str) -> str:
        """The scales or the zero points, which broadcast to what `split` gives."""
        if (number := _constant(value)) is not None:
            return scalars.constant(number, f32)
        hint = "scales" if value is self.decode.scale else "zero_points"
        tile = self._loaded(value, start, self.schedule.kc, hint)
        if not any(isinstance(op, kernel.LoadOp) for op in self.body.needs([value])):
            return tile
        return self.oriented(tile)

    def oriented(self, tile: str) -> str:
        raise NotImplementedError

    def split(self, tile: str, rows: str) -> str:
        """`[rows, k]` as `[rows, groups, kc]`, if there are several groups."""
        shape = f"[{rows}, {self.groups}, {self.schedule.kc}]"
        return f"tl.reshape({tile}, {shape})" if self.groups > 1 else tile

    def _loaded(self, value: SSAValue, start: str, terms: int, hint: str) -> str:
        """`[n, k / terms]`, of a value that stays the same for so many `terms`."""
        op = value.owner
        assert isinstance(op, Operation)
        if isinstance(op, kernel.LoadOp):
            return self.let(hint, self._load(op, start, terms))
        operands = [self._loaded(x, start, terms, hint) for x in op.operands]
        return self.let(op.name.split(".")[1], scalars.spell(op, operands))

    def _load(self, op: kernel.LoadOp, start: str, terms: int) -> str:
        count, columns = self.schedule.k // terms, "k"
        if terms > 1:
            first = "" if start == "0" else f"{start} // BLOCK_K * {count} + "
            columns = self.let(f"k_over_{terms}", first + self.body.indexer.lanes(count))
        return self._load_at(op, terms, _TILE, f"{columns}[None, :]", f"[BLOCK_N, {count}]")

    def _load_at(self, op: kernel.LoadOp, terms: int, tile: Tile, at: str, shape: str) -> str:
        """`at` counts along `k` in steps of so many `terms`."""
        indexer = self.body.indexer
        offset = substitute(indexer.grid.flattened(op.offset), {"k": var("k") * terms})
        spelled = indexer.spell(offset, tile, {"k": Named(at, _ALONG_K)})
        address = f"{self.body.pointers[op.buffer]} + {grouped(spelled)}"
        if not variables(offset) >= set(_TILE):
            address = f"tl.broadcast_to({address}, {shape})"
        masks, end = indexer.masks(tile, {"n"}), ceil_div(indexer.grid["k"].extent, terms)
        if end * terms % self.schedule.k != 0:
            masks.append(f"{at} < {end}")
        return f"tl.load({address}{f', mask={conjunction(masks)}, other=0' if masks else ''})"

    def decoded(self, codes: str, start: str) -> str:
        """In float32, from a byte for each code."""
        if self.format is CodeFormat.uint8:
            codes += ".to(tl.uint8, bitcast=True)"
        steps = f"{'decode_fp8' if self.format is CodeFormat.fp8 else 'decode_integer'}({codes})"
        if self.zero_point != 0:
            steps = f"({steps} - {self.per_group(self.decode.zero_point, start)})"
        return self.let("decoded", f"{steps} * {self.per_group(self.decode.scale, start)}")


class _RowProduct(_Product):
    """Its tiles are `[runs, n, bytes]`, with a run of terms for each thread.

    In that order Triton gives codes, scales and activations one layout, and converts none.
    """

    def write(self, uses_ptx: bool) -> None:
        runs, width = self.schedule.k // THREAD_TERMS, THREAD_TERMS // self.format.per_byte
        sums = self.zeros(f"{runs}, BLOCK_N, {width}")
        with self.body.indexer.loop("k") as start:
            row = f"{self.activations()}.to(tl.float32)"
            if self.format.per_byte == 2:
                parts = [self.code.names.fresh(hint) for hint in ("even", "odd")]
                split = f"tl.split(tl.reshape({row}, [{runs}, 1, {width}, 2]))"
                self.code.write(f"{', '.join(parts)} = {split}")
            else:
                parts = [self.let("row", f"tl.reshape({row}, [{runs}, 1, {width}])")]
            codes = self._loaded(self.decode.byte, start, self.format.per_byte, "codes")
            codes = f"tl.broadcast_to({codes}, {sums}.shape)"
            weights = (uses_ptx and self._by_ptx(codes, start)) or self._weights(codes, start)
            for weight, part in zip(weights, parts, strict=True):
                self.code.write(f"{sums} = tl.fma({weight}, {part}, {sums})")
        total = f"tl.sum(tl.sum({sums}, 2), 0)[None, :]"
        self.body.anchors[self.op.result] = self.code.let("total", total)

    def oriented(self, tile: str) -> str:
        return tile

    def _weights(self, codes: str, start: str) -> list[str]:
        rounded = f".to({scalars.triton_type(self.op.rhs.type)}).to(tl.float32)"
        return [self.decoded(x, start) + rounded for x in _halves(codes, self.format)]

    def _by_ptx(self, codes: str, start: str) -> list[str]:
        """The same bits, in a third of the instructions. Empty if there is no such way."""
        scale = self.decode.scale.owner
        is_narrow = isinstance(scale, arith.ExtFOp) and scale.input.type == self.op.rhs.type == bf16
        if not is_narrow or not ptx.decodes(self.format, self.zero_point):
            return []
        assert self.zero_point is not None
        scales = self.per_group(self.decode.scale, start)
        names = [self.code.names.fresh("weight") for _ in range(self.format.per_byte)]
        decoded = ptx.decode_to_bfloat16(self.format, int(self.zero_point), codes, scales)
        self.code.write(f"{', '.join(names)}, = {decoded}")
        return names

    def _load(self, op: kernel.LoadOp, start: str, terms: int) -> str:
        lanes, runs = self.body.indexer.lanes, self.schedule.k // THREAD_TERMS
        first = "" if start == "0" else f"{start} // {THREAD_TERMS} + "
        run = self.let("run", f"{first}{lanes(runs)}[:, None, None]")
        if (width := THREAD_TERMS // terms) > 1:
            at = f"{width} * {run} + {lanes(width)}[None, None, :]"
        else:
            at = f"{run} // {terms // THREAD_TERMS}"
        at, shape = self.let(f"k_over_{terms}", at), f"[{runs}, BLOCK_N, {width or 1}]"
        return self._load_at(op, terms, ("k", "n", "byte"), at, shape)


class _DecodingProduct(_Product):
    """The weight is the dot's first operand, the only one that `wgmma` takes from registers."""

    def write(self) -> None:
        op, total = self.op, self.zeros("BLOCK_N, BLOCK_M")
        with self.body.indexer.loop("k") as start:
            x, weight = f"tl.trans({self.activations()})", self._weight(start)
            product = kinds.dot(weight, x, total, op.lhs.type, op.tf32 is not None)
            self.code.write(f"{total} = {product}")
        self.body.anchors[op.result] = self.code.let("transposed", f"tl.trans({total})")

    def oriented(self, tile: str) -> str:
        return f"{tile}[:, :, None]" if self.groups > 1 else tile

    def _weight(self, start: str) -> str:
        weight = self.decoded(self.split(self.codes(start), "BLOCK_N"), start)
        if self.groups > 1:
            weight = f"tl.reshape({weight}, [BLOCK_N, BLOCK_K])"
        return self.let("weight", f"{weight}.to({scalars.triton_type(self.op.rhs.type)})")


class _QuantizedProduct(_Product):
    """Each group's sum has its own scales, so several groups in a tile make a batch of dots."""

    def write(self) -> None:
        is_batch = self.groups > 1
        total = self.zeros(f"{self.groups}, BLOCK_M, BLOCK_N" if is_batch else "BLOCK_M, BLOCK_N")
        with self.body.indexer.loop("k", prefetch=True) as start:
            x = self.split(self.activations(), "BLOCK_M")
            codes, shift = self._operand(start)
            scale = self.per_group(self.decode.scale, start)
            value, step, rest = self._plane("value", f"tl.permute({x}, 1, 0, 2)" if is_batch else x)
            residual, ratio, _ = self._plane("residual", rest)
            coarse, fine = (self._dot(plane, codes, shift) for plane in (value, residual))
            sums = self.let("sums", f"tl.fma({fine}, {ratio}, {coarse})")
            self.code.write(f"{total} = tl.fma({sums}, {step} * {scale}, {total})")
        if is_batch:
            total = self.code.let("total", f"tl.sum({total}, 0)")
        self.body.anchors[self.op.result] = total

    def oriented(self, tile: str) -> str:
        return f"tl.trans({tile})[:, None, :]" if self.groups > 1 else f"tl.trans({tile})"

    def _operand(self, start: str) -> tuple[str, str | None]:
        """The codes as a dot takes them, and what is still to be subtracted from each."""
        codes, subtracted = self.codes(start), 0
        if self.format is CodeFormat.fp8:
            codes = f"{codes}.to(tl.float8e4nv, bitcast=True)"
        elif self.format is CodeFormat.uint8:
            codes, subtracted = f"{codes} ^ -128", 128
        elif self.format.per_byte == 2 and self.zero_point and self.zero_point in range(16):
            subtracted = int(self.zero_point)
            codes = f"{codes} - {subtracted}"
        order = "1, 2, 0" if self.groups > 1 else "1, 0"
        codes = self.let("operand", f"tl.permute({self.split(codes, 'BLOCK_N')}, {order})")
        if self.zero_point == subtracted:
            return codes, None
        shift = self.per_group(self.decode.zero_point, start)
        return codes, self.let("shift", f"{shift} - {subtracted}" if subtracted else shift)

    def _plane(self, hint: str, x: str) -> list[str]:
        """The codes of `x`, each row's scale, and what rounding has left."""
        names = [self.code.names.fresh(hint + suffix) for suffix in ("", "_scale", "_rest")]
        function = "quantize_fp8" if self.format is CodeFormat.fp8 else "quantize_int8"
        self.code.write(f"{', '.join(names)} = {function}({x})")
        return names

    def _dot(self, plane: str, codes: str, shift: str | None) -> str:
        if self.format is CodeFormat.fp8:  # by default, an H100 would sum in fewer bits
            text = f"tl.dot({plane}, {codes}, max_num_imprecise_acc=0)"
        else:
            text = f"{kinds.dot(plane, codes, None, i8)}.to(tl.float32)"
        if shift:
            axis = 2 if self.groups > 1 else 1
            text += f" - tl.sum({plane}.to(tl.float32), {axis}, keep_dims=True) * {shift}"
        return self.let(f"{plane}_sums", text)


def _halves(tile: str, format: CodeFormat) -> list[str]:
    """The codes in each byte."""
    if format is CodeFormat.int4:
        return [f"({tile} << 4) >> 4", f"{tile} >> 4"]
    return [f"{tile} & 15", f"({tile} >> 4) & 15"] if format is CodeFormat.uint4 else [tile]


def _constant(value: SSAValue) -> float | None:
    return scalars.number(value.owner) if isinstance(value.owner, arith.ConstantOp) else None
