"""Builds a graph against the variable store, and keeps the two in step."""

from collections.abc import Iterable, Mapping
from functools import partial
from threading import RLock
from weakref import WeakSet

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import ge
from transroad.dialects.text import show
from transroad.engine.base import Engine
from transroad.engine.compilation import Compilation
from transroad.engine.dump import Dumper
from transroad.engine.loaded import LoadedGraph
from transroad.frontends.ir import declarations_of
from transroad.frontends.source import Trace
from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Derived, StoredVariable, describe
from transroad.support.errors import Error
from transroad.support.road import Road
from transroad.support.utils.collector import collector_paused
from transroad.support.utils.interrupts import uninterrupted
from transroad.transforms.variables.storage import DerivedPlan, StorageConstraint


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
            constraints = self._constraints(ge.declared_variables(module), variables)
            compilation = Compilation(self.engine, module, dumper, traced.host, constraints)
            plan = compilation.storage_plan()

            # The build works on new storage. Nothing else sees that until the build has succeeded.
            roads = {variables[name]: x.road for name, x in plan.variables.items()}
            storage = {x: self.store.storage_for(x, road) for x, road in roads.items()}
            derived = {
                name: self._derived(compilation.owner, x, variables, roads)
                for name, x in plan.derived.items()
            }
            tensors = {name: storage[variables[name]].tensor for name in plan.variables}
            build = compilation.build(tensors | {name: x.tensor for name, x in derived.items()})
            loaded = LoadedGraph(
                self.store,
                build,
                traced.link(build.functions, partial(_tensor_of, variables)),
                uses={variables[name]: x.is_wanted for name, x in plan.variables.items()},
                written=list(dict.fromkeys(variables[name] for name in traced.assigned)),
                derived={derived[name]: x.is_assigned for name, x in plan.derived.items()},
            )
            self._reroute({x: road for x, road in roads.items() if road != x.road}, storage)
            self._loaded.add(loaded)
            return loaded

    def _constraints(
        self, names: Iterable[str], variables: Mapping[str, StoredVariable]
    ) -> dict[str, StorageConstraint]:
        """Says where each variable's data is now, and whether it may move.

        A road that a build gains by is fixed, even if that build is stale. So no graphs undo each
        other's choices.
        """
        wanted = {x for loaded in self._loaded for x, gains in loaded.uses.items() if gains}
        may_move, constraints = self.engine.options.variable_fusion, {}
        first_names: dict[StoredVariable, str] = {}
        for name in names:
            variable = variables[name]
            first = first_names.setdefault(variable, name)
            is_fixed = variable in wanted or variable.is_captured or not may_move
            tied_to = None if first == name else first
            constraints[name] = StorageConstraint(variable.road, is_fixed, tied_to)
        return constraints

    def _derived(
        self,
        engine: Engine,
        plan: DerivedPlan,
        variables: Mapping[str, StoredVariable],
        roads: Mapping[StoredVariable, Road],
    ) -> Derived:
        """Builds that derive the same thing from the same sources share it."""
        sources = [variables[name] for name in plan.sources]
        key = show(plan.refresh), *((source, roads[source]) for source in sources)
        if (derived := self.store.derived.get(key)) is None:
            refresh = engine.build_graph(plan.refresh, {}, {}).functions["main"]
            derived = Derived(self.store.allocate(plan.spec), sources, refresh)
            self.store.derived[key] = derived
        return derived

    def _reroute(
        self, roads: Mapping[StoredVariable, Road], storage: Mapping[StoredVariable, DenseTensor]
    ) -> None:
        """Converts the data into its new storage, and drops the builds for the old."""
        if not roads:
            return
        self.store.prepare_reroute(roads)
        stale = [x for x in self._loaded if not roads.keys().isdisjoint(x.uses)]
        changes = {variable: (road, storage[variable]) for variable, road in roads.items()}
        with self.store.lock.exclusive:
            uninterrupted(self._switch, changes, stale)

    def _switch(
        self, changes: Mapping[StoredVariable, tuple[Road, DenseTensor]], stale: list[LoadedGraph]
    ) -> None:
        """In this order, a failure anywhere is safe."""
        self.store.convert(changes)
        for loaded in stale:
            loaded.expire()
        for variable, (road, storage) in changes.items():
            variable.road, variable.storage = road, storage


def check_types(module: ModuleOp, variables: Mapping[str, StoredVariable]) -> None:
    """Kernels trust the declarations, and a saved file can hold any tensor under a name."""
    for x in declarations_of(module):
        if (wanted := describe(x.dtype, x.shape)) != (held := variables[x.name].signature):
            message = f"the graph takes the variable {x.name!r} for {wanted}, but it is {held}"
            raise Error(message, hint="if the Session was loaded from a file, save that again")


def _tensor_of(variables: Mapping[str, StoredVariable], name: str) -> Tensor:
    return variables[name].tensor
