"""Takes one graph through an engine, and through its compiler for what it does not support."""

from collections.abc import Mapping

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects.syntax import where
from transroad.dialects.verify import verify
from transroad.engine.base import Build, Engine, Function
from transroad.engine.dump import Dumper
from transroad.support.errors import Error
from transroad.transforms.canonicalize import Canonicalize
from transroad.transforms.fusion.roots import is_computed
from transroad.transforms.outline import outline
from transroad.transforms.pipeline import run_passes


class Plan:
    """Optimises `module` in place at once. `build` follows when its variables have storage."""

    def __init__(self, engine: Engine, module: ModuleOp, dumper: Dumper | None = None):
        self._engine, self._module = engine, module
        self._host: dict[str, Function] = dict(dumper.instrument(module)) if dumper else {}
        self._parts: dict[str, ModuleOp] = {}
        if engine.partition(module):
            verify(module)
        self.owner = engine
        """The engine that builds the graph itself, with its variables."""
        declined = (op for op in module.walk() if is_computed(op) and not engine.supports(op))
        if (op := next(declined, None)) is not None:
            if engine.compiler is None:
                raise Error(
                    f"the engine {engine.name!r} does not support {op.name}", where=where(op)
                )
            run_passes(module, [Canonicalize()])
            self.owner, self._parts = engine.compiler, outline(module, engine.supports, engine.name)
        for part in self._parts.values():
            engine.optimize_graph(part)
        self.owner.optimize_graph(module)

    def build(self, variables: Mapping[str, Tensor]) -> Build:
        parts = {name: self._engine.build_graph(x, {}, {}) for name, x in self._parts.items()}
        host = self._host | {name: part.functions["main"] for name, part in parts.items()}
        build = self.owner.build_graph(self._module, variables, host)
        return Build(build.module, build.functions, (*build.parts, *parts.values()))
