"""Reads the option `precision`: which variable is to have which."""

import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from transroad.support.errors import Error

PrecisionOption = str | Mapping[str, str | None] | None

WIDEST_FIRST = None, "bf16", "int8", "fp8", "int4"


class PrecisionPolicy:
    """A Session's. It remembers which patterns have matched a name."""

    def __init__(self, option: PrecisionOption):
        self._preset = option if isinstance(option, str) else None
        self._patterns = option if isinstance(option, Mapping) else {}
        self._unmatched = set(self._patterns)
        self._some_names: list[str] = []

    @property
    def is_preset(self) -> bool:
        return self._preset is not None

    def of(self, names: Iterable[str], is_buffer: bool = False) -> str | None:
        """For the variable with these names. A buffer may be a mask, or state that a graph writes.

        A pattern overrides another that covers it. Among the rest, the widest precision wins.
        """
        names = list(names)
        matching = [x for x in self._patterns if any(_matches(name, x) for name in names)]
        self._unmatched.difference_update(matching)
        self._some_names = [*self._some_names, *names][:3]
        deciding = [x for x in matching if not any(_is_narrower(other, x) for other in matching)]
        wishes = [self._patterns[x] for x in deciding]
        precision = min(wishes, key=WIDEST_FIRST.index, default=self._preset)
        is_named = not self._patterns.keys().isdisjoint(names)
        return None if is_buffer and precision != "bf16" and not is_named else precision

    def check_patterns(self) -> None:
        """A pattern may be meant for a graph that is added later, unless none has matched."""
        if not self._unmatched:
            return
        listed = ", ".join(repr(x) for x in self._patterns if x in self._unmatched)
        message = f"in the option precision, no variable matches {listed}"
        hint = (
            f"a pattern must match a whole name, such as {self._some_names}, and * stands for "
            "any text; add all graphs before calling one"
        )
        if len(self._unmatched) == len(self._patterns):
            raise Error(message, hint=hint)
        self._unmatched.clear()
        warnings.warn(f"{message}\n  hint: {hint}", RuntimeWarning, stacklevel=2)


def _is_narrower(pattern: str, other: str) -> bool:
    return _matches(pattern, other) and not _matches(other, pattern)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)  # a name may have brackets in it
