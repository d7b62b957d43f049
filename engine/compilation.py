"""Takes one graph through an engine, and through its compilers for what it does not support."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from torch import Tensor
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.stages import first_decision, first_of_a_plan, has_tasks
from transroad.dialects.syntax import where
from transroad.dialects.verify import verify
from transroad.engine.base import Build, Engine, Function
from transroad.engine.compiling import CompilingEngine
from transroad.engine.dump import Dumper
from transroad.engine.registry import is_built_in
from transroad.support.encoding import part_names
from transroad.support.errors import Error
from transroad.transforms.calls import inline, inline_unlike_calls
from transroad.transforms.history import record
from transroad.transforms.outline import outline
from transroad.transforms.pipeline import encoding_passes, expansion_passes, session_passes
from transroad.transforms.quantization.expand_encodings import ExpandEncodings
from transroad.transforms.registry import parse_passes
from transroad.transforms.running import run_passes
from transroad.transforms.simplification.canonicalize import Canonicalize
from transroad.transforms.simplification.decompose import Decompose
from transroad.transforms.variables.storage import (
    StorageConstraint,
    StoragePlan,
    constrain,
    constrain_parts,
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
        _apply(module, parse_passes(engine.options.passes), run_passes)
        if is_built_in(type(engine)):  # another engine may know a plugin's ops
            Decompose().apply(Context(), module)
        if dumper or not isinstance(engine, CompilingEngine):  # they see each op as it runs
            inline(module, ge.calls_in(module))
        self.decides_storage = first_decision(module) is not None
        """Whether the IR says how its variables are stored, so that the store has to follow."""
        is_planned = first_of_a_plan(module) is not None
        if self.decides_storage:
            self._resume(module, is_planned)
        elif constraints is not None:
            self._meet(module, constraints)
        self.encoded = ge.encoded_variables(module)
        """The variables that are quantized in this graph."""
        self._module = module
        self._host: dict[str, Function] = {
            **(host or {}),
            **(dumper.instrument(module) if dumper else {}),
        }
        self._parts: dict[str, tuple[Engine, ModuleOp]] = {}
        if engine.partition(module):
            verify(module)
        while declined := next((op for op in module.walk() if not engine.supports(op)), None):
            if engine.compiler is None or is_planned:
                message = f"the engine {engine.name!r} does not support {declined.name}"
                hint = "give it IR that is not compiled yet" if is_planned else "give it a compiler"
                raise Error(message, where=where(declined), hint=hint)
            self._split_off(engine)
            engine = engine.compiler
        self.owner = engine
        """The engine that builds the graph itself, with its variables."""
        if not is_planned:
            engine.optimize_graph(module)
        elif isinstance(engine.last_compiler, CompilingEngine) and not has_tasks(module):
            _apply(module, [Decompose(), *expansion_passes()], run_passes)

    def _resume(self, module: ModuleOp, is_planned: bool) -> None:
        """Takes IR from any point of the pipeline."""
        passes = [] if is_planned else encoding_passes()
        _apply(module, [*passes, ExpandEncodings()], run_passes)

    def _meet(self, module: ModuleOp, constraints: Mapping[str, StorageConstraint]) -> None:
        constrain(module, constraints)
        inline_unlike_calls(module)
        _apply(module, [*encoding_passes(), *session_passes()], _unverified)
        parts = (part for name in ge.encoded_variables(module) for part in part_names(name))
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


def _apply(
    module: ModuleOp,
    passes: Sequence[ModulePass],
    run: Callable[[ModuleOp, Sequence[ModulePass]], None],
) -> None:
    if passes:
        record(module, passes)
        run(module, passes)


def _unverified(module: ModuleOp, passes: Sequence[ModulePass]) -> None:
    """Until unlike calls are inlined, the module may be invalid."""
    for each in passes:
        each.apply(Context(), module)
