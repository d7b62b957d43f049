"""Answers questions about sizes, and remembers the conditions under which the answers hold."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from transroad.dialects.ge.builder import Value
from transroad.support.errors import Error
from transroad.support.index import Size, evaluate, is_nonnegative, substitute, var, variables


class Sizes:
    """Each symbol is at least 1. What cannot be proved is decided by the typical sizes."""

    def __init__(self, size_hints: Mapping[str, int]):
        self.size_hints = size_hints
        self.guards: dict[Size, None] = {}
        """The trace holds for the sizes that make none of these negative."""

    def at(self, size: Size) -> int:
        """At the typical sizes. It promises nothing."""
        return evaluate(size, self.size_hints)

    def holds(self, guard: Size) -> bool:
        """Whether `guard >= 0`."""
        answer = self.at(guard) >= 0
        claim = guard if answer else -1 - guard
        if not is_nonnegative(substitute(claim, {x: var(x) + 1 for x in variables(claim)})):
            self.guards[claim] = None
        return answer

    def equal(self, a: Size, b: Size) -> bool:
        a, b = (a, b) if self.at(a) <= self.at(b) else (b, a)
        return self.holds(a - b) and self.holds(b - a)

    def constant(self, size: Size) -> int:
        self.equal(size, self.at(size))
        return self.at(size)

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.holds(b - a) else b

    def maximum(self, a: Size, b: Size) -> Size:
        return a if self.holds(a - b) else b

    def fitted(self, x: Value, shape: Sequence[Size], may_repeat: bool = False) -> Value:
        """`x`, which must have this shape or broadcast to it, with its sizes spelt as there."""
        fits = x.rank <= len(shape) if may_repeat else x.rank == len(shape)
        for axis in range(-x.rank if fits else 0, 0):
            ours, theirs = x.shape[axis], shape[axis]
            if may_repeat and (ours == 1 or self.at(theirs) != self.at(ours) == 1):
                theirs = 1
            if ours != theirs and (fits := fits and self.equal(ours, theirs)):
                x = x.narrow(axis, 0, theirs)
        if not fits:
            found, wanted = ([*map(self.at, sizes)] for sizes in (x.shape, shape))
            raise Error(f"a tensor of shape {found} does not fit {wanted}")
        return x

    def common_shape(self, *shapes: Sequence[Size]) -> list[Size]:
        """What they broadcast to."""

        def preference(size: Size) -> tuple[bool, bool, int]:
            return size == 1, self.at(size) == 1, len(variables(size))

        columns = zip_longest(*map(reversed, shapes), fillvalue=1)
        return [min(sizes, key=preference) for sizes in columns][::-1]

    def together(self, *values: Value) -> list[Value]:
        """Ready to be broadcast against each other."""
        shape = self.common_shape(*(x.shape for x in values))
        return [self.fitted(x, shape, may_repeat=True) for x in values]
