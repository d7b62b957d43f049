"""Dot products of bytes in vectors, in each way that CPUs have them."""

from collections.abc import Sequence

from llvmlite import ir

from transroad.codegen.native.llvm.values import I8, I16, I32, Register, call
from transroad.support.encoding import CodeFormat
from transroad.support.index import Size
from transroad.support.target import WORD_BYTES, ByteDots, CpuTarget

_PMADDWD = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
_PMADDUBSW = {8: "llvm.x86.avx2.pmadd.ub.sw", 16: "llvm.x86.avx512.pmaddubs.w.512"}


class VectorDots:
    """Multiplies signed bytes on the left by a word of codes in each lane on the right.

    A word is split into `ways` operands. Each has its own word of the left operand, whose terms
    are `arranged` to match.
    """

    def __init__(self, kind: ByteDots, format: CodeFormat, target: CpuTarget):
        self.kind, self.format, self.target = kind, format, target
        self.is_halved = format.per_byte == 2
        self.is_widened = kind is ByteDots.madd and not self.is_halved
        """Two products of bytes could saturate 16 bits, so each byte gets 16 bits of its own."""
        self.terms = WORD_BYTES * format.per_byte
        self.ways = 2 if self.is_halved or self.is_widened else 1
        self.term_bytes = 2 if self.is_widened else 1

    @property
    def bias(self) -> int:
        """What `split` adds to each code, to give it the sign that the instruction takes."""
        is_signed = self.format.is_signed_integer
        if self.is_halved:
            return 8 if is_signed else 0
        if self.kind is ByteDots.vnni and is_signed:
            return 128
        return -128 if self.kind is ByteDots.sdot and not is_signed else 0

    def arranged(self, terms: Register) -> Register:
        """Some bytes of the left operand, as they are to be stored."""
        assert terms.lanes is not None
        words, ways = range(0, terms.lanes, self.terms), range(self.ways)
        order = [at + i for at in words for way in ways for i in range(way, self.terms, self.ways)]
        terms = terms.shuffle(order) if self.ways > 1 else terms
        return terms.cast("sext", I16) if self.is_widened else terms

    def split(self, word: Register) -> list[Register]:
        if self.bias:
            word = word.apply("xor", -0x77777778 if self.is_halved else -0x7F7F7F80)
        if self.is_halved:
            return [word & 0x0F0F0F0F, (word >> 4) & 0x0F0F0F0F]
        if not self.is_widened:
            return [word]
        pairs, shift = word.viewed(I16), "ashr" if self.format.is_signed_integer else "lshr"
        return [x.apply(shift, 8).viewed(I32) for x in (pairs << 8, pairs)]

    def sums_in_16_bits(self, words: Size) -> bool:
        """Sixteen products of a byte and half a byte fit. To widen them once saves multiplies."""
        is_native = self.kind is ByteDots.madd and self.target.lanes in _PMADDUBSW
        return is_native and self.is_halved and isinstance(words, int) and words <= 4

    def add_narrow(
        self, total: Register, lhs: Sequence[Register], rhs: Sequence[Register]
    ) -> Register:
        low, high = (_pmaddubsw(b, a) for a, b in zip(lhs, rhs, strict=True))
        return (total.viewed(I16) + low + high).viewed(I32)

    def widened(self, total: Register) -> Register:
        pairs = total.viewed(I16)
        return _pmaddwd(pairs, pairs.number(1).spread(pairs.lanes))

    def add(self, total: Register, lhs: Sequence[Register], rhs: Sequence[Register]) -> Register:
        """Without its instruction, a kind is spelt out, so that any CPU can test all around it."""
        pairs = list(zip(lhs, rhs, strict=True))
        if self.kind is ByteDots.madd and self.is_halved and self._has_instruction(total):
            return total + self.widened(
                self.add_narrow(total.number(0).spread(total.lanes), lhs, rhs)
            )
        for a, b in pairs:
            total = self._add_one(total, a, b)
        return total

    def _add_one(self, total: Register, a: Register, b: Register) -> Register:
        if not self._has_instruction(total):
            element = I16 if self.is_widened else I8
            return total + _spelt_out(a, b, element, is_unsigned=self.kind is ByteDots.vnni)
        if self.kind is ByteDots.madd:
            return total + _pmaddwd(a.viewed(I16), b.viewed(I16))
        name = f"llvm.x86.avx512.vpdpbusd.{32 * (total.lanes or 0)}"
        if self.kind is ByteDots.sdot:
            name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return call(total.builder, name, total.type, total, b.viewed(I8), a.viewed(I8))

    def _has_instruction(self, vector: Register) -> bool:
        own = ByteDots.vnni if self.target.byte_dots is ByteDots.amx else self.target.byte_dots
        if vector.lanes != self.target.lanes:
            return False
        return vector.lanes in _PMADDWD if self.kind is ByteDots.madd else self.kind is own


def _pmaddwd(a: Register, b: Register) -> Register:
    words = a.viewed(I32)
    return call(a.builder, _PMADDWD[words.lanes or 0], words.type, a, b)


def _pmaddubsw(unsigned: Register, signed: Register) -> Register:
    name, type = _PMADDUBSW[signed.lanes or 0], signed.viewed(I16).type
    return call(signed.builder, name, type, unsigned.viewed(I8), signed.viewed(I8))


def _spelt_out(a: Register, b: Register, element: ir.Type, is_unsigned: bool) -> Register:
    """For each word, the sum of its elements' products. Only `b` may be unsigned."""
    x = a.viewed(element).cast("sext", I32)
    products = x * b.viewed(element).cast("zext" if is_unsigned else "sext", I32)
    while products.lanes != a.lanes:
        even, odd = (range(first, products.lanes or 0, 2) for first in (0, 1))
        products = products.shuffle(even) + products.shuffle(odd)
    return products
