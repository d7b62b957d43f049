"""What a trace knows about its sizes: their symbols, ranges and size hints, and its guards."""

from dataclasses import dataclass

from transroad.support import index
from transroad.support.index import Expr, Size


@dataclass(frozen=True)
class SymbolInfo:
    hint: int
    """Its value in the call that is traced."""
    least: int = 0
    most: int | None = None


class ShapeEnv:
    """Answers questions about sizes. What the ranges leave open, the size hints decide.

    Each such decision adds a guard, so that the trace is used only where the answer is the same.
    """

    def __init__(self, symbols: dict[str, SymbolInfo] | None = None):
        self.symbols = {} if symbols is None else symbols
        self._guards: dict[Size, None] = {}

    @property
    def guards(self) -> tuple[Size, ...]:
        """The trace holds for the sizes that make none of these negative."""
        return tuple(self._guards)

    def declare(self, name: str, info: SymbolInfo) -> Expr:
        self.symbols[name] = info
        return index.var(name)

    def hint(self, size: Size) -> int:
        """Its value in the traced call. This adds no guard."""
        hints = {name: self.symbols[name].hint for name in index.variables(size)}
        return index.evaluate(size, hints)

    def is_nonnegative(self, size: Size) -> bool:
        """Whether `size >= 0` can be proved. This adds no guard."""
        # The prover takes each variable to start at 0, so count each from its least value.
        shifted = {x: index.var(x) + self.symbols[x].least for x in index.variables(size)}
        return index.is_nonnegative(index.substitute(size, shifted))

    def require(self, *guards: Size) -> None:
        """Guards on each being non-negative, unless that can be proved."""
        for guard in guards:
            if not self.is_nonnegative(guard):
                self._guards[guard] = None

    def holds(self, size: Size) -> bool:
        """Whether `size >= 0`."""
        answer = self.hint(size) >= 0
        self.require(size if answer else -1 - size)
        return answer

    def equal(self, a: Size, b: Size) -> bool:
        # If they differ, the first question then says so, and one guard is enough.
        if self.hint(a) > self.hint(b):
            a, b = b, a
        return self.holds(a - b) and self.holds(b - a)

    def constant(self, size: Size) -> int:
        """Specialises the trace on the size's hint."""
        hint = self.hint(size)
        self.require(size - hint, hint - size)
        return hint

    def minimum(self, a: Size, b: Size) -> Size:
        return a if self.holds(b - a) else b

    def maximum(self, a: Size, b: Size) -> Size:
        return a if self.holds(a - b) else b
