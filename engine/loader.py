"""Builds a graph against the variable store, and keeps the two in step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from threading import RLock
from typing import Any
from weakref import WeakSet

from torch import Tensor
from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, UnitAttr

from transroad.dialects import ge
from transroad.dialects.attributes import RoadAttr
from transroad.dialects.text import show
from transroad.engine.base import Build, Engine
from transroad.engine.compilation import Compilation
from transroad.engine.dump import Dumper
from transroad.frontends.ir import declarations_of
from transroad.frontends.source import Trace
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Derived, StoredVariable, describe
from transroad.support.errors import Error, InputError
from transroad.support.road import Road, RoadStep
from transroad.support.utils.collector import collector_paused
from transroad.support.utils.interrupts import uninterrupted
from transroad.support.utils.jobs import side_by_side
from transroad.support.utils.slow_path import SlowPath
from transroad.transforms.analysis.variables import assigned_variables
from transroad.transforms.driver import functions
from transroad.transforms.variables.fence_writes import FenceWrites


class StaleBuild(Exception):
    """A variable has left the road that this build was made for."""


class LoadedGraph:
    """A build, with the variables that it works on."""

    def __init__(
        self,
        store: Store,
        build: Build,
        call: Callable[[Sequence[Tensor]], Any],
        uses: Mapping[StoredVariable, bool],
        written: Sequence[StoredVariable],
        derived: Mapping[Derived, bool],
    ):
        """`derived` says of each derived variable whether the build itself keeps it up to date."""
        self._store, self._call = store, call
        self.modules, self.generated = build.modules, build.generated
        self.uses = uses
        """Each variable, and whether this build gains by its road."""
        self._written, self._derived = written, derived
        self._epoch, self.is_stale = -1, False
        self._slow_path = SlowPath()

    @property
    def derived(self) -> list[Derived]:
        return [*self._derived]

    def run(self, inputs: Sequence[Tensor]) -> Any:
        store = self._store
        self._slow_path.calls += 1
        if store.order.is_capturing():
            with store.lock.exclusive:
                return self._capture(inputs)
        store.collect()
        if not self._written:
            with store.lock.shared:
                if not self._derived or self._epoch == store.epoch:
                    store.order.before_read()
                    return self._call(inputs)
        with store.lock.exclusive:
            store.order.before_write()
            for derived in self._derived:
                if derived.refresh():
                    self._slow_path.taken(
                        "a graph computes its derived variables again",
                        "the variables that they come from are written between calls",
                        "write them less often, or open the Session with variable_fusion=False",
                    )
            self._epoch = -1 if any(x.is_volatile for x in self._derived) else store.epoch
            return self._write(inputs) if self._written else self._call(inputs)

    def _capture(self, inputs: Sequence[Tensor]) -> Any:
        """A call inside the caller's CUDA graph, whose replays the store never hears of."""
        store = self._store
        for variable in self.uses:
            variable.is_captured = True
        store.captured[self] = self.derived
        store.refresh_captured()
        results = self._call(inputs)
        if self._written:
            for variable in self._written:
                variable.is_volatile = True
            store.mark_written(self._written)
            store.refresh_captured()
        return results

    def _write(self, inputs: Sequence[Tensor]) -> Any:
        try:
            results = self._call(inputs)
        except InputError:
            raise
        except BaseException:
            self._store.mark_written(self._written)
            self._store.after_write()
            raise
        self._store.mark_written(self._written)
        for derived, is_kept_fresh in self._derived.items():
            if is_kept_fresh:
                derived.mark_fresh()
        self._store.after_write()
        return results

    def expire(self) -> None:
        """Lets go of all memory, but not of its roads. The caller holds the store's lock."""
        self._call, self.is_stale = _refuse, True
        self._written, self._derived = (), {}

    def retire(self) -> None:
        """Lets go of its roads too."""
        self.expire()
        self.uses = {}
        self._store.captured.pop(self, None)


def _refuse(inputs: Sequence[Tensor]) -> Any:
    raise StaleBuild


class Loader:
    def __init__(self, engine: Engine, store: Store):
        self.engine, self.store = engine, store
        self.lock = RLock()
        """Roads change only under it, so a build can plan without stopping other calls."""
        self._loaded: WeakSet[LoadedGraph] = WeakSet()

    @collector_paused()
    def load(
        self, traced: Trace, variables: Mapping[str, StoredVariable], dumper: Dumper | None = None
    ) -> LoadedGraph:
        """`variables` go by the names that `traced` has for them. A failure changes nothing."""
        with self.lock:
            self.store.check_open()
            self.store.check_not_capturing("build a graph")
            check_types(traced.module, variables)
            module = traced.module.clone()
            named = self._declare(module, variables)
            FenceWrites().apply(Context(), module)
            compilation = Compilation(self.engine, module, dumper, traced.host)
            declared = ge.declared_variables(module)
            # The passes have chosen roads, and declared derived variables with a `refresh`.
            roads = {named[name]: _road(op) for name, op in declared.items() if not op.refresh}
            storage = {x: self.store.storage_for(x, road) for x, road in roads.items()}
            with side_by_side():
                derived = {
                    name: self._derive(compilation.owner, module, op, named, roads)
                    for name, op in declared.items()
                    if op.refresh
                }
                uses = {x: bool(declared[n].wanted) for n, x in named.items() if n in declared}
                assigned = assigned_variables(module)
                is_kept_fresh = {x: name in assigned for name, x in derived.items()}
                tensors = {name: storage[x] for name, x in named.items() if x in storage}
                build = compilation.build(tensors | {n: x.tensor for n, x in derived.items()})
            call = traced.link(build.functions, partial(_tensor_of, variables))
            written = list(dict.fromkeys(variables[name] for name in traced.assigned))
            loaded = LoadedGraph(self.store, build, call, uses, written, is_kept_fresh)
            # Data moves only now that the build has succeeded.
            self._reroute({x: (road, storage[x]) for x, road in roads.items() if road != x.road})
            self._loaded.add(loaded)
            return loaded

    def _reroute(self, changes: Mapping[StoredVariable, tuple[Road, Tensor]]) -> None:
        def expire() -> None:
            for other in list(self._loaded):
                if not changes.keys().isdisjoint(other.uses):
                    other.expire()

        if changes:
            with self.store.lock.exclusive:
                uninterrupted(self.store.reroute, changes, expire)

    def _declare(
        self, module: ModuleOp, variables: Mapping[str, StoredVariable]
    ) -> dict[str, StoredVariable]:
        """Leaves one declaration for each variable, which says where its data is now.

        A road that a build gains by is fixed, even if that build is stale. So no graphs undo each
        other's choices.
        """
        wanted = {x for loaded in self._loaded for x, gains in loaded.uses.items() if gains}
        declared = ge.declared_variables(module)
        first: dict[StoredVariable, str] = {}
        for name, op in declared.items():
            variable = variables[name]
            if first.setdefault(variable, name) != name:  # it is tied to an earlier one
                kept = declared[first[variable]]
                kept.trained = kept.trained or op.trained
                module.body.block.erase_op(op)
                continue
            op.held = RoadAttr(variable.road) if variable.road else None
            if (
                variable in wanted
                or variable.is_captured
                or not self.engine.options.variable_fusion
            ):
                op.fixed = UnitAttr()
        for ref in module.walk():
            if isinstance(ref, ge.RefOp):
                ref.variable = SymbolRefAttr(first[variables[ref.variable_name]])
        return {name: variable for variable, name in first.items()}

    def _derive(
        self,
        engine: Engine,
        module: ModuleOp,
        op: ge.VariableOp,
        named: Mapping[str, StoredVariable],
        roads: Mapping[StoredVariable, Road],
    ) -> Derived:
        """Takes the refresh function out of `module`. Builds that have the same one share."""
        assert op.refresh is not None
        (refresh,) = (x for x in functions(module) if x.sym_name == op.refresh.root_reference)
        refresh.detach()
        alone, sources = _anonymous(refresh), [named[name] for name in op.source_names]
        op.refresh = op.sources = None
        key = show(alone), *((source, roads[source]) for source in sources)
        if (derived := self.store.derived.get(key)) is None:
            compute = engine.build_graph(alone, {}, {}).functions["main"]
            derived = self.store.derived[key] = Derived(
                self.store.allocate(op.stored), sources, compute
            )
        return derived


def _road(op: ge.VariableOp) -> Road:
    """An engine that plans no roads leaves the layout that the source declared."""
    return (RoadStep("transdata", op.stored),) if op.stored.layout and not op.steps else op.steps


def check_types(module: ModuleOp, variables: Mapping[str, StoredVariable]) -> None:
    """Kernels trust the declarations, and a saved file can hold any tensor under a name."""
    for x in declarations_of(module):
        if (wanted := describe(x.dtype, x.shape)) != (held := variables[x.name].signature):
            message = f"the graph takes the variable {x.name!r} for {wanted}, but it is {held}"
            raise Error(message, hint="if the Session was loaded from a file, save that again")


def _tensor_of(variables: Mapping[str, StoredVariable], name: str) -> Tensor:
    return variables[name].tensor


def _anonymous(function: func.FuncOp) -> ModuleOp:
    function.sym_name = StringAttr("main")
    for op in function.walk():
        for result in op.results:
            result.name_hint = None
    return ModuleOp([function])
