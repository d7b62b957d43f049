"""Takes one graph through an engine, and through its compilers for what it does not support."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from torch import Tensor
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.dialects.syntax import where
from transroad.dialects.verify import verify
from transroad.engine.base import Build, Engine, Function
from transroad.engine.compiling import CompilingEngine
from transroad.engine.dump import Dumper
from transroad.support.encoding import Encoding, part_names
from transroad.support.errors import Error
from transroad.transforms.calls import inline, inline_unlike_calls
from transroad.transforms.outline import outline
from transroad.transforms.pipeline import encoding_passes, session_passes
from transroad.transforms.running import run_passes
from transroad.transforms.simplification.canonicalize import Canonicalize
from transroad.transforms.variables.storage import (
    StorageConstraint,
    StoragePlan,
    constrain,
    constrain_parts,
    encodings_of,
)


class Compilation:
    """Optimises `module` in place at once. `build` follows when its variables have storage."""

    def __init__(
        self,
        engine: Engine,
        module: ModuleOp,
        dumper: Dumper | None = None,
        host: Mapping[str, Any] | None = None,
        constraints: Mapping[str, StorageConstraint] | None = None,
    ):
        """`host` has the functions that the module's own `ge.host` ops and collectives name.

        A graph whose variables are in a store comes with that store's `constraints`.
        """
        self.encodings: Mapping[str, Encoding] = {}
        """Of each variable that is quantized in this graph."""
        if dumper or not isinstance(engine, CompilingEngine):  # they see each op as it runs
            inline(module, ge.calls_in(module))
        if constraints is not None:
            self._meet(module, constraints)
        self._module = module
        self._host: dict[str, Function] = {
            **(host or {}),
            **(dumper.instrument(module) if dumper else {}),
        }
        self._parts: dict[str, tuple[Engine, ModuleOp]] = {}
        if engine.partition(module):
            verify(module)
        while declined := next((op for op in module.walk() if not engine.supports(op)), None):
            if engine.compiler is None:
                message = f"the engine {engine.name!r} does not support {declined.name}"
                raise Error(message, where=where(declined), hint="give it a compiler")
            self._split_off(engine)
            engine = engine.compiler
        self.owner = engine
        """The engine that builds the graph itself, with its variables."""
        engine.optimize_graph(module)

    def _meet(self, module: ModuleOp, constraints: Mapping[str, StorageConstraint]) -> None:
        constrain(module, constraints)
        inline_unlike_calls(module)
        for each in encoding_passes():
            each.apply(Context(), module)
        self.encodings = encodings_of(module)
        for each in session_passes():
            each.apply(Context(), module)
        parts = (part for name in self.encodings for part in part_names(name))
        constrain_parts(module, {part: constraints[part] for part in parts})
        inline_unlike_calls(module)

    def _split_off(self, engine: Engine) -> None:
        run_passes(self._module, [Canonicalize()])
        names = (f"{engine.name}{number}" for number in count(len(self._parts)))
        for name, part in outline(self._module, engine.supports, names).items():
            engine.optimize_graph(part)
            self._parts[name] = engine, part

    def storage_plan(self) -> StoragePlan:
        return StoragePlan.of(self._module)

    def build(self, variables: Mapping[str, Tensor]) -> Build:
        parts = {name: engine.build_graph(x, {}, {}) for name, (engine, x) in self._parts.items()}
        host = self._host | {name: part.functions["main"] for name, part in parts.items()}
        build = self.owner.build_graph(self._module, variables, host)
        return replace(build, parts=(*build.parts, *parts.values()))
