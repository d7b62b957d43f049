"""Finds engines by name."""

from importlib.metadata import EntryPoint, entry_points

import torch

from transroad.engine.base import Engine
from transroad.engine.options import Options
from transroad.support.errors import Error, unknown

GROUP = "transroad.engines"

_BUILT_IN = {
    "native": "transroad.engine.native:NativeEngine",
    "triton": "transroad.engine.triton:TritonEngine",
    "reference": "transroad.engine.reference:ReferenceEngine",
}


def find_engine(name: str | type) -> type[Engine]:
    """Only the engine that is asked for is imported."""
    if not isinstance(name, str):
        if issubclass(name, Engine):
            return name
        raise Error(
            f"the option engine must be an engine's name, or a subclass of Engine, not {name!r}"
        )
    points = {key: EntryPoint(key, value, GROUP) for key, value in _BUILT_IN.items()}
    if name not in points:
        points |= {point.name: point for point in entry_points(group=GROUP)}
    if name not in points:
        raise unknown("engine", name, points)
    try:
        kind = points[name].load()
    except (ImportError, AttributeError) as error:
        raise Error(f"cannot load the engine {name!r}: {error}", hint="install it again") from error
    if not (isinstance(kind, type) and issubclass(kind, Engine)):
        raise Error(f"{points[name].value}, registered as the engine {name!r}, is not an Engine")
    return kind


def _is_built_in(engine: Engine) -> bool:
    return f"{type(engine).__module__}:{type(engine).__name__}" in _BUILT_IN.values()


def open_engine(place: torch.device, options: Options) -> Engine:
    default = {"cpu": "native", "cuda": "triton"}.get(place.type, "reference")
    engine = find_engine(options.engine or default)()
    if not _is_built_in(last := engine.last_compiler):
        last.set_compiler(find_engine(default)())
    engine.initialize(place, options)
    if not hasattr(engine.last_compiler, "options"):
        hint = "call super().initialize(place, options) in its initialize"
        raise Error(f"the engine {engine.name!r} has not initialised its compiler", hint=hint)
    return engine
