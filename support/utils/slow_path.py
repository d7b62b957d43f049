"""Tells the user of a slow path that has become the usual one."""

import warnings

PATIENCE = 8
"""Calls in a row. Warming up takes fewer: `generate()` builds on its first three."""


class SlowPathWarning(RuntimeWarning):
    """Call after call does work that is meant to be rare."""


class SlowPath:
    """Warns once `PATIENCE` calls in a row have `taken` the path. The owner counts `calls`."""

    def __init__(self) -> None:
        self.calls = 0
        self._latest = 0
        """The last call that took the path."""
        self._streak = 0
        self._has_warned = False

    def taken(self, what: str, cause: str, hint: str) -> None:
        if self.calls != self._latest:
            self._streak = self._streak + 1 if self.calls == self._latest + 1 else 1
            self._latest = self.calls
        if self._streak >= PATIENCE and not self._has_warned:
            self._has_warned = True
            message = f"{what} on every call, because {cause}\n  hint: {hint}"
            warnings.warn(message, SlowPathWarning, stacklevel=2)
