"""A graph compiler that runs at the speed of frozen weights while the weights stay alive."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from transroad.support.errors import Error
from transroad.support.utils.collector import collector_paused

if TYPE_CHECKING:
    from transroad.backend import Backend, explain
    from transroad.dialects.ge.graph import GraphBuilder
    from transroad.engine.base import Build, Engine
    from transroad.engine.dump import Dump
    from transroad.formats import transdata
    from transroad.generation.generator import Generator
    from transroad.graph import Graph
    from transroad.parsing import parse
    from transroad.report import Report
    from transroad.runtime.profiling import Profile, profile
    from transroad.saving.loading import load
    from transroad.session import Session
    from transroad.training.step import TrainStep
    from transroad.variables import Variable

__all__ = [
    "Backend",
    "Build",
    "Dump",
    "Engine",
    "Error",
    "Generator",
    "Graph",
    "GraphBuilder",
    "Profile",
    "Report",
    "Session",
    "TrainStep",
    "Variable",
    "explain",
    "load",
    "parse",
    "profile",
    "transdata",
]

# These load on first use, so that the compiler's own tools start without importing torch.
_HOMES = {
    "Backend": "backend",
    "Build": "engine.base",
    "Dump": "engine.dump",
    "Engine": "engine.base",
    "Generator": "generation.generator",
    "Graph": "graph",
    "GraphBuilder": "dialects.ge.graph",
    "Profile": "runtime.profiling",
    "Report": "report",
    "Session": "session",
    "TrainStep": "training.step",
    "Variable": "variables",
    "explain": "backend",
    "load": "saving.loading",
    "parse": "parsing",
    "profile": "runtime.profiling",
    "transdata": "formats",
}


def __getattr__(name: str) -> Any:
    if name in ("onnx", "runtime"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collector_paused():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
