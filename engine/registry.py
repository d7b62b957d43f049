"""Finds engines by name."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from inspect import Signature, signature
from typing import Any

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


def is_built_in(kind: type[Engine]) -> bool:
    return f"{kind.__module__}:{kind.__name__}" in _BUILT_IN.values()


def _instance(kind: type[Engine], keywords: Mapping[str, Any]) -> Engine:
    """An engine's own options are its constructor's."""
    own = Signature() if is_built_in(kind) else signature(kind)
    try:
        own.bind(**keywords)
    except TypeError as error:
        hint = f"its options are {', '.join(own.parameters) or 'none'}"
        raise Error(f"the engine {kind.name!r} refuses its options: {error}", hint=hint) from None
    return kind(**keywords)


def open_engine(place: torch.device, options: Options) -> Engine:
    default = {"cpu": "native", "cuda": "triton"}.get(place.type, "reference")
    engine = _instance(find_engine(options.engine or default), options.engine_options or {})
    if not is_built_in(type(last := engine.last_compiler)):
        last.set_compiler(find_engine(default)())
    engine.initialize(place, options)
    if not hasattr(engine.last_compiler, "options"):
        hint = "call super().initialize(place, options) in its initialize"
        raise Error(f"the engine {engine.name!r} has not initialised its compiler", hint=hint)
    return engine
