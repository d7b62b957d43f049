"""Lines of Python, with fresh names, shared subexpressions and invariants kept out of loops."""

import builtins
import keyword
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


class Namespace:
    """Turns any text into an ASCII identifier that is not yet in use."""

    def __init__(self, reserved: Iterable[str]):
        self._taken = {*reserved, *keyword.kwlist, *vars(builtins)}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name


@dataclass
class _Suite:
    axis: str | None
    lines: list[str] = field(default_factory=list)
    known: dict[str, str] = field(default_factory=dict)


class SourceWriter:
    """The body of one function."""

    def __init__(self, names: Namespace):
        self.names = names
        self._suites = [_Suite(None)]

    @property
    def lines(self) -> list[str]:
        return self._suites[0].lines

    def write(self, *lines: str) -> None:
        self._suites[-1].lines.extend(lines)

    def let(self, hint: str, text: str, along: Collection[str] = ()) -> str:
        """A name for `text`, computed once and outside the loops that it does not vary `along`."""
        suite = next(s for s in reversed(self._suites) if s.axis is None or s.axis in along)
        if text not in suite.known:
            suite.known[text] = self.names.fresh(hint)
            suite.lines.append(f"{suite.known[text]} = {text}")
        return suite.known[text]

    def is_inside(self, axis: str) -> bool:
        return any(suite.axis == axis for suite in self._suites)

    @contextmanager
    def loop(self, axis: str | None, header: str) -> Iterator[None]:
        """Nothing is kept out of one that has no `axis`."""
        self._suites.append(_Suite(axis))
        yield
        self.write(header, *(f"    {line}" for line in self._suites.pop().lines))


def grouped(text: str) -> str:
    """`text` as an operand: in parentheses, unless it is a name with at most a subscript."""
    return text if re.fullmatch(r"\w+(\[[^]]*\])?", text) else f"({text})"


def conjunction(conditions: Iterable[str]) -> str:
    parts = list(conditions)
    return parts[0] if len(parts) == 1 else " & ".join(map(grouped, parts))
