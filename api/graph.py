"""A Session's graph."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.engine.loaded import LoadedGraph, StaleBuild
from transroad.engine.loader import Loader
from transroad.exporting import exported
from transroad.frontends.source import Source, Trace
from transroad.frontends.torch.internals import may_have_tangents
from transroad.gradients import cut_off, refuse_tangents, wants_gradients
from transroad.inputs import bind
from transroad.report import Report, Storage
from transroad.runtime.tensors.memory import with_memory
from transroad.runtime.variables.variable import Derived, StoredVariable, describe
from transroad.support.encoding import PRECISIONS
from transroad.support.errors import Error
from transroad.support.utils.interrupts import uninterrupted
from transroad.support.utils.progress import progress
from transroad.support.utils.slow_path import SlowPath

_NEW_CALL = (
    "each has a new Python value, or a new size that the model needs as a constant",
    "pass numbers that change as tensors, and pad the inputs to a few sizes",
)
_AS_A_TENSOR = "keep it in a tensor, or draw it outside the model and pass it in as one"
_NEW_ROAD = "other graphs change how its variables are stored", "add all graphs before calling any"

Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


class Graph:
    """Call it as its source would be called. It builds itself again whenever it has to."""

    def __init__(
        self, name: str, source: Source, variables: Mapping[str, StoredVariable], loader: Loader
    ):
        self.name = name
        """Its key in `session.graphs`."""
        self._source: Source | None = source
        self._variables, self._loader = variables, loader
        self._loaded: WeakKeyDictionary[Trace, LoadedGraph] = WeakKeyDictionary()
        self._latest: Trace | None = None
        self._prefix: str | None = None
        """What the Session puts before its names for variables, unless it was loaded."""
        self._builds, self._slow_path = 0, SlowPath()
        self._dumper = loader.engine.options.dumper(name)

    @property
    def inputs(self) -> Sequence[str]:
        """The names of the input tensors. Before a module is traced, those of its parameters."""
        return list(self._open().inputs)

    @property
    def outputs(self) -> Sequence[str]:
        """The names of the results. A module has none before it is traced."""
        return list(self._open().outputs)

    @property
    def ir(self) -> ModuleOp:
        """A copy of the latest trace, before any pass, under the Session's names for variables.

        It has the names of inputs and results, constants, and buffers that are not persistent.
        """
        source = self._open()
        try:
            latest = self._latest_of_source()
            trace = source.standalone(latest) if latest else source.general_trace()
            if trace is None:
                hint = "call it once, or give add_graph an example=(args, kwargs)"
                raise Error("no call has shown what it takes", hint=hint)
        except Error as error:
            message = f"the graph {self.name!r} has no IR that stands alone: {error.message}"
            raise Error(message, where=error.where, hint=error.hint) from None
        return exported(trace, self._variables, self._prefix, self._loader)

    def _latest_of_source(self) -> Trace | None:
        return self._latest

    @property
    def source(self) -> Source:
        """The front end that makes its traces."""
        return self._open()

    @property
    def stored_variables(self) -> Mapping[str, StoredVariable]:
        """The store's records of its variables, by the graph's own names for them."""
        return self._variables

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        traced, tensors = bind(self._source or self._open(), args, kwargs)
        return self._run(traced, tensors, (args, kwargs))

    def _run(self, traced: Trace, tensors: Sequence[Tensor], call: Call) -> Any:
        if may_have_tangents():
            refuse_tangents(tensors)
        is_simple = not (traced.assigned or traced.written_inputs or traced.finish)
        for x in tensors:
            if type(x) is not Tensor or x.requires_grad or not x.is_contiguous():
                # What is no tensor at all is left to the signature, which knows its name.
                tensors = [
                    with_memory(x, f"input {at}") if isinstance(x, Tensor) else x
                    for at, x in enumerate(tensors)
                ]
                is_simple = is_simple and not wants_gradients(tensors)
                break
        self._latest = traced
        self._slow_path.calls += 1
        if self._dumper:
            self._dumper.begin_step()
        while True:
            loaded = self._loaded.get(traced)
            try:
                if loaded is None or loaded.is_stale:
                    loaded = self._load(traced)
                if is_simple:
                    return loaded.run(tensors)
                return uninterrupted(self._whole, loaded, traced, call, tensors)
            except StaleBuild:  # another thread changed a road before this call got the lock
                continue

    def _whole(
        self, loaded: LoadedGraph, traced: Trace, call: Call, tensors: Sequence[Tensor]
    ) -> Any:
        """A call with all that belongs to it."""
        is_cut = wants_gradients(tensors)
        results = cut_off(self.name, loaded.run, tensors) if is_cut else loaded.run(tensors)
        return traced.finish(results, *call) if traced.finish else results

    def explain(self) -> Report:
        """A report of the build that ran last, and of how many there have been."""
        self._open()
        if self._latest is None:
            return Report(title=self.name, storage=self._storage([], {}))
        loaded = self._load(self._latest)
        report = Report.of_build(loaded.generated, self._latest.fallbacks)
        storage = self._storage(loaded.derived, {name: note for name, _, note in report.roads})
        return replace(report, builds=self._builds, storage=storage, title=self.name)

    def _storage(self, derived: Sequence[Derived], notes: Mapping[str, str]) -> tuple[Storage, ...]:
        copies = defaultdict(list)
        for x in derived:
            for source in x.sources:
                copies[source].append((describe(x.tensor.dtype, x.tensor.shape), x.tensor.nbytes))
        first_names: dict[StoredVariable, str] = {}
        for name, variable in self._variables.items():
            first_names.setdefault(variable, name)
        return tuple(
            Storage(
                x.name,
                x.signature,
                ", ".join(map(str, x.road)),
                x.nbytes,
                [copy for each in (x, *x.parts) for copy in copies[each]],
                notes.get(name, ""),
                _encoding_of(x),
                self._loader.store.encoding_error(x),
            )
            for x, name in first_names.items()
        )

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}>"

    def _open(self) -> Source:
        self._loader.store.check_open()
        if self._source is None:
            raise Error(f"the graph {self.name!r} has been removed", hint="add it again")
        return self._source

    def _prepare(self, example: tuple[Any, Any] | None) -> None:
        source = self._open()
        self._latest = bind(source, *example)[0] if example else source.only_trace
        if self._latest is not None:
            self._load(self._latest)

    def _quantize(self) -> None:
        """The first build does that, so one that has never been built is built now."""
        if not self._builds:
            with suppress(Error):  # to save it will fail too, and say why
                self._latest = next(iter(self._open().standalone_traces()), None)
            if self._latest is not None:
                self._load(self._latest)

    def _load(self, traced: Trace) -> LoadedGraph:
        with self._loader.lock:
            self._open()
            loaded = self._loaded.get(traced)
            if loaded is None or loaded.is_stale:
                why = _NEW_CALL if loaded is None else _NEW_ROAD
                if loaded is None and traced.cause:
                    why = f"it reads {traced.cause!r}, which keeps changing", _AS_A_TENSOR
                self._slow_path.taken(f"the graph {self.name!r} is built", *why)
                with progress(f"building {self.name}"):
                    loaded = self._loader.load(traced, self._variables, self._dumper)
                self._loaded[traced] = loaded
                self._builds += 1
            return loaded

    def _retire(self) -> None:
        """The caller holds the locks."""
        for loaded in self._loaded.values():
            loaded.retire()
        self._loaded.clear()
        self._source, self._latest, self._variables = None, None, {}


def _encoding_of(variable: StoredVariable) -> str:
    if variable.encoded:
        return str(variable.encoded.encoding)
    is_asked = variable.precision in PRECISIONS and len(variable.shape) > 1
    return "not quantized: too thin, or not read as a weight" if is_asked else ""
