"""A graph compiler that runs at the speed of frozen weights while the weights stay alive."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from transroad.support.errors import Error

if TYPE_CHECKING:
    from transroad.backend import Backend, explain
    from transroad.report import Report

__all__ = ["Backend", "Error", "Report", "explain"]

# These load on first use, so that the compiler's own tools start without importing torch.
_HOMES = {"Backend": "backend", "explain": "backend", "Report": "report"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
