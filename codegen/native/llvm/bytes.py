"""Loads and stores vectors of bytes that are not adjacent. No CPU gathers or scatters bytes."""

from dataclasses import dataclass
from itertools import groupby

from llvmlite import ir

from transroad.codegen.native.llvm.builder import Code
from transroad.codegen.native.llvm.values import I8, Register, shaped
from transroad.dialects.kernel.access import LANE
from transroad.support.index import Size, evaluate, substitute, variables

SHORTEST_RUN = 4
"""Of lanes that one access serves."""


@dataclass(frozen=True)
class ByteLanes:
    """Lanes whose `steps` from the first are known at compile time."""

    code: Code
    buffer: Register
    first: Size
    steps: list[int]

    @staticmethod
    def of(code: Code, buffer: Register, offset: Size) -> "ByteLanes | None":
        first = substitute(offset, {str(LANE): 0})
        if variables(offset - first) != {str(LANE)} or not code.is_uniform(first):
            return None
        steps = [evaluate(offset - first, {str(LANE): lane}) for lane in range(code.lanes)]
        return ByteLanes(code, buffer, first, steps)

    def load(self, span: Size, mask: Register | None) -> Register | None:
        """From a buffer of `span` bytes, if they lie regularly. `mask` is for all lanes."""
        code, stride = self.code, self.steps[1]
        is_even = self.steps == [lane * stride for lane in range(code.lanes)]
        if is_even and stride in (2, 4) and span % stride == 0:
            word = ir.IntType(8 * stride)
            address = self.buffer.offset(code.index(self.first // stride), word)
            shift = code.index(self.first % stride * 8).cast("trunc", word)
            return (address.load(shaped(word, code.lanes), mask) >> shift).cast("trunc", I8)
        if not (runs := self._runs()):
            return None
        loaded = code.number(0, I8).spread(code.lanes)
        for run in runs:
            part = self._address(run).load(shaped(I8, len(run)), mask)
            part = part.shuffle([x - run.start if x in run else 0 for x in self.steps])
            picks = [lane + code.lanes * (x in run) for lane, x in enumerate(self.steps)]
            loaded = loaded.shuffle(picks, part)
        return loaded

    def store(self, value: Register) -> bool:
        """Tells whether they lie regularly. Otherwise it does nothing."""
        runs = self._runs() if len(set(self.steps)) == len(self.steps) else []
        for run in runs:
            self._address(run).store(value.shuffle([*map(self.steps.index, run)]))
        return bool(runs)

    def _runs(self) -> list[range]:
        """Of adjacent bytes, if there are few."""
        numbered = enumerate(sorted(set(self.steps)))
        groups = ([x for _, x in run] for _, run in groupby(numbered, lambda x: x[1] - x[0]))
        runs = [range(run[0], run[-1] + 1) for run in groups]
        return runs if len(runs) * SHORTEST_RUN <= len(self.steps) else []

    def _address(self, run: range) -> Register:
        return self.buffer.offset(self.code.index(self.first + run.start), I8)
