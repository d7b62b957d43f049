"""The base of a plugin's op."""

from typing import Any

from transroad.dialects.ge.elementwise import PureOp


class CompositeOp(PureOp):
    """An op that is defined by other ops. So it has a meaning, and kernels on every back end."""

    def decompose(self, build: Any) -> Any:
        """Gives its result as a `Value`, made with a builder that stands before it."""
        raise NotImplementedError(f"{type(self).__name__} must define decompose(self, build)")
