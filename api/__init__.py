"""A graph compiler that runs at the speed of frozen weights while the weights stay alive."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from transroad.support.errors import Error

if TYPE_CHECKING:
    from transroad.backend import Backend, explain
    from transroad.dialects.ge.graph import GraphBuilder
    from transroad.formats import transdata
    from transroad.graph import Graph
    from transroad.report import Report
    from transroad.session import Session
    from transroad.variables import Variable

__all__ = [
    "Backend",
    "Error",
    "Graph",
    "GraphBuilder",
    "Report",
    "Session",
    "Variable",
    "explain",
    "transdata",
]

# These load on first use, so that the compiler's own tools start without importing torch.
_HOMES = {
    "Backend": "backend",
    "Graph": "graph",
    "GraphBuilder": "dialects.ge.graph",
    "Report": "report",
    "Session": "session",
    "Variable": "variables",
    "explain": "backend",
    "transdata": "formats",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
