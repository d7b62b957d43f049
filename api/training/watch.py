"""Warns of a checkpoint that is taken from a module or optimizer which a Session has outrun."""

import warnings
from functools import partial
from typing import Any

from torch import nn, optim

from transroad.support.errors import StaleCheckpointWarning

_INERT = partial(slice)
"""A hook that does nothing, and that a pickle can hold without needing transroad."""


class Watch:
    """A hook on `state_dict()`, which also notices `deepcopy` and `pickle`."""

    def __init__(self, owner: nn.Module | optim.Optimizer):
        self.is_behind, self._what = False, type(owner).__name__
        parts: list[Any] = [owner]
        if isinstance(owner, nn.Module):
            parts = [x for x in owner.modules() if [*x.parameters(False), *x.buffers(False)]]
        self._handles = [part.register_state_dict_pre_hook(self) for part in parts]

    def __call__(self, *_: object) -> None:
        if self.is_behind:
            message = f"this {self._what} lacks what a Session has trained since"
            hint = "call step.write_back() first, or use session.state_dict()"
            warnings.warn(f"{message}\n  hint: {hint}", StaleCheckpointWarning, stacklevel=1)

    def __deepcopy__(self, memo: object) -> Any:
        self()
        return _INERT

    def __reduce__(self) -> Any:
        self()
        return _INERT.__reduce__()

    def release(self) -> None:
        """It stays if its warning will always be true."""
        for handle in () if self.is_behind else self._handles:
            handle.remove()
