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
from transroad.engine.precision import PrecisionPolicy
from transroad.frontends.ir import declarations_of
from transroad.frontends.source import Trace
from transroad.runtime.tensors.dense import DenseTensor
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Derived, Encoded, StoredVariable, describe
from transroad.support.encoding import part_names
from transroad.support.errors import Error
from transroad.support.road import Road
from transroad.support.utils.collector import collector_paused
from transroad.support.utils.interrupts import uninterrupted
from transroad.transforms.variables.storage import DerivedPlan, StorageConstraint, StoragePlan


class Loader:
    def __init__(self, engine: Engine, store: Store):
        self.engine, self.store = engine, store
        self.precision = PrecisionPolicy(engine.options.precision)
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
            self.precision.check_patterns()
            module = traced.module.clone()
            constraints = self.constraints([x.name for x in declarations_of(module)], variables)
            compilation = Compilation(self.engine, module, dumper, traced.host, constraints)
            plan = compilation.storage_plan()

            # The build works on new storage. Nothing else sees that until the build has succeeded.
            encoded = self._new_encodings(compilation.encoded, plan, variables)
            variables = _with_parts(variables, compilation.encoded, encoded)
            roads = {variables[name]: x.road for name, x in plan.variables.items()}
            if compilation.decides_storage:
                _check_can_follow(compilation.encoded, plan, variables)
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
                uses={
                    variables[name]: x.is_wanted or compilation.decides_storage
                    for name, x in plan.variables.items()
                },
                written=list(dict.fromkeys(variables[name] for name in traced.assigned)),
                derived={derived[name]: x.is_assigned for name, x in plan.derived.items()},
            )
            moved = {x: road for x, road in roads.items() if road != x.road}
            self._reroute(moved, storage, encoded)
            self._loaded.add(loaded)
            return loaded

    def constraints(
        self, names: Iterable[str], variables: Mapping[str, StoredVariable]
    ) -> dict[str, StorageConstraint]:
        """Says where each variable's data is now, and whether it may move.

        A road that a build gains by is fixed, even if that build is stale. So no graphs undo each
        other's choices.
        """
        wanted = {x for loaded in self._loaded for x, gains in loaded.uses.items() if gains}
        options, constraints = self.engine.options, {}
        first_names: dict[StoredVariable, str] = {}

        def is_fixed(variable: StoredVariable) -> bool:
            return variable in wanted or variable.is_captured or not options.variable_fusion

        for name in names:
            variable = variables[name]
            first, encoded = first_names.setdefault(variable, name), variable.encoded
            constraints[name] = StorageConstraint(
                variable.road,
                is_fixed(variable),
                tied_to=None if first == name else first,
                precision=None if variable.is_captured else variable.precision,
                is_preset=self.precision.is_preset,
                encoding=encoded.encoding if encoded else None,
                has_master=encoded.has_master if encoded else options.keep_master,
            )
            parts = [StorageConstraint(x.road, is_fixed(x)) for x in variable.parts]
            new = StorageConstraint(is_fixed=not options.variable_fusion)
            for part, constraint in zip(part_names(name), parts or [new, new], strict=True):
                constraints.setdefault(part, constraint)
        return constraints

    def _new_encodings(
        self,
        records: Mapping[str, ge.EncodedOp],
        plan: StoragePlan,
        variables: Mapping[str, StoredVariable],
    ) -> dict[StoredVariable, Encoded]:
        """Empty parts on their planned roads, for each variable that is not quantized yet."""
        found = {}
        for name, record in records.items():
            if (variable := variables[name]).encoded is None:
                roads = [plan.variables[part].road for part in part_names(name)]
                parts = self.store.new_parts(variable, record.encoding.data, roads)
                found[variable] = Encoded(record.encoding.data, parts, record.no_master is None)
        return found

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
        self,
        roads: Mapping[StoredVariable, Road],
        storage: Mapping[StoredVariable, DenseTensor],
        encoded: Mapping[StoredVariable, Encoded],
    ) -> None:
        """Converts and encodes the data into its new storage, and drops the builds for the old."""
        if not roads and not encoded:
            return
        self.store.prepare_reroute(roads)
        self.store.prepare_encodings(encoded)
        changed = {*roads, *encoded}
        stale = [x for x in self._loaded if not changed.isdisjoint(x.uses)]
        changes = {variable: (road, storage[variable]) for variable, road in roads.items()}
        with self.store.lock.exclusive:
            uninterrupted(self._switch, changes, encoded, stale)

    def _switch(
        self,
        changes: Mapping[StoredVariable, tuple[Road, DenseTensor]],
        encoded: Mapping[StoredVariable, Encoded],
        stale: list[LoadedGraph],
    ) -> None:
        """In this order, a failure anywhere is safe."""
        self.store.fill(encoded)
        moves = [self.store.rerouting(variable, *change) for variable, change in changes.items()]
        for loaded in stale:
            loaded.expire()
        for move in moves:
            move()
        for variable, form in encoded.items():
            variable.attach(form)


def _with_parts(
    variables: Mapping[str, StoredVariable],
    quantized: Iterable[str],
    new: Mapping[StoredVariable, Encoded],
) -> dict[str, StoredVariable]:
    named = dict(variables)
    for name in quantized:
        variable = variables[name]
        named.update(zip(part_names(name), variable.parts or new[variable].parts, strict=True))
    return named


def _check_can_follow(
    records: Mapping[str, ge.EncodedOp], plan: StoragePlan, variables: Mapping[str, StoredVariable]
) -> None:
    """Refuses compiled IR if the Session cannot store a variable as that says."""
    named: dict[StoredVariable, str] = {}
    for name in {**plan.variables, **records}:
        variable, record = variables[name], records.get(name)
        wanted = (record.encoding.data, record.no_master is None) if record else None
        if named.setdefault(variable, name) != name:
            problem = f"is another name for {named[variable]!r}"
        elif variable.encoded and wanted != (variable.encoded.encoding, variable.has_master):
            problem = "is quantized in another way"
        elif variable.precision and not record:
            problem = f"has the precision {variable.precision}"
        elif variable.is_captured and name in plan.variables and not record:
            problem = "is in a CUDA graph" if plan.variables[name].road != variable.road else ""
        else:
            problem = ""
        if problem:
            message = f"the IR says how to store {name!r}, which in this Session {problem}"
            raise Error(message, hint="give it a prefix or a Session of its own, with no precision")


def check_types(module: ModuleOp, variables: Mapping[str, StoredVariable]) -> None:
    """Kernels trust the declarations, and a saved file can hold any tensor under a name."""
    for x in declarations_of(module):
        if (wanted := describe(x.dtype, x.shape)) != (held := variables[x.name].signature):
            message = f"the graph takes the variable {x.name!r} for {wanted}, but it is {held}"
            raise Error(message, hint="if the Session was loaded from a file, save that again")


def _tensor_of(variables: Mapping[str, StoredVariable], name: str) -> Tensor:
    return variables[name].tensor
