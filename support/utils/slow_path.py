"""Tells the user of a slow path that has become the usual one."""

import warnings

PATIENCE = 8
"""Calls in a row. Warming up takes fewer: `generate()` builds on its first three."""


class SlowPathWarning(RuntimeWarning):
    """Call after call does work that is meant to be rare."""


class SlowPath:
    """Its owner counts `calls`, and says when one takes the path. It warns once."""

    def __init__(self) -> None:
        self.calls = 0
        self._latest, self._streak, self._has_warned = 0, 0, False

    def taken(self, what: str, cause: str, hint: str) -> None:
        if self.calls != self._latest:
            self._streak = self._streak + 1 if self.calls == self._latest + 1 else 1
            self._latest = self.calls
        if self._streak >= PATIENCE and not self._has_warned:
            self._has_warned = True
            message = f"{what} on every call, because {cause}\n  hint: {hint}"
            warnings.warn(message, SlowPathWarning, stacklevel=2)
