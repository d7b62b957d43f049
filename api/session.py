"""A Session owns variables and the graphs that share them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor, nn, optim
from torch.export import ExportedProgram
from xdsl.dialects.builtin import ModuleOp

from transroad import state
from transroad.engine.codec import KernelCodec
from transroad.engine.conversion import KernelConverter
from transroad.engine.loader import Loader
from transroad.engine.options import Options
from transroad.engine.registry import open_engine
from transroad.engine.variable_binding import Origins, VariableBinder
from transroad.frontends.source import Declaration
from transroad.frontends.torch.internals import uncompiled
from transroad.frontends.torch.tracing.modes import Peers
from transroad.generation.generator import Generator
from transroad.generation.opening import check_generates, generator_of, read_generation_config
from transroad.graph import Graph
from transroad.live.copies import Copies
from transroad.runtime.collectives import Communicator, group_or_default
from transroad.runtime.tensors.forms import place_of
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Role, StoredVariable
from transroad.saving import archive
from transroad.saving.restoring import Restorer
from transroad.saving.snapshot import Snapshot, take_snapshot
from transroad.sources import declarations_of, open_loss, open_source
from transroad.support.errors import Error, unknown
from transroad.support.utils.interrupts import uninterrupted
from transroad.training.broadcast import broadcast
from transroad.training.state import TrainingState
from transroad.training.step import TrainStep, check_step
from transroad.variables import NamedView, Variable
from transroad.weights import with_weights

if TYPE_CHECKING:
    from onnx import ModelProto

T = TypeVar("T")


class Session:
    """Stores each variable in the layout that its kernels want, and keeps it writable."""

    def __init__(self, device: str | torch.device = "cpu", **options: Any):
        self.device = place_of(device)
        """Where its variables are stored, and its graphs run."""
        self.options = Options.of(options)
        self._engine = open_engine(self.device, self.options)
        self._converter = KernelConverter(self._engine)
        self._codec = KernelCodec(self._engine)
        self._store = Store(self.device, self._converter, self._codec)
        self._loader = Loader(self._engine, self._store)
        self._origins = Origins()
        self._copies = Copies(self._store)
        self._peers = Peers()
        self._graphs: dict[str, Graph] = {}
        self._groups: dict[object, Communicator] = {}
        self._next_number = 0
        self.graphs: Mapping[str, Graph] = NamedView("graph", self._graphs)
        """Its graphs by name, as a read-only mapping."""
        wrap = partial(_variable, self._store)
        self.variables: Mapping[str, Variable] = NamedView("variable", self._store.variables, wrap)
        """Its variables by name, as a read-only mapping."""

    def add_graph(
        self,
        source: "nn.Module | ExportedProgram | ModelProto | ModuleOp | str | os.PathLike[str]",
        name: str | None = None,
        prefix: str = "",
        share: bool = False,
        example: tuple[Sequence[Any], Mapping[str, Any]] | None = None,
        dynamic_shapes: Any = None,
        weights: str | os.PathLike[str] | None = None,
    ) -> Graph:
        """Copies the parameters and buffers of `source` into variables named `prefix` + name.

        With `share`, a name that is taken means that variable. `example=(args, kwargs)` builds at
        once. `weights` names safetensors files to read instead, for a module on the meta device.
        If anything fails, the Session stays as it was.
        """
        with self._loader.lock, self._adding(name, prefix) as label:
            opened, declarations = open_source(
                source, self.device, self.options.strict, self._peers, dynamic_shapes
            )
            with with_weights(source, declarations, weights) as declared:
                binder = self._bind(label, declared, prefix, share)
            graph = Graph(label, opened, binder.variables, self._loader)
            graph._prepare(_checked_example(example))
            uninterrupted(self._admit, binder, graph)
        return graph

    def add_train_step(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Any],
        optimizer: optim.Optimizer,
        name: str | None = None,
        prefix: str = "",
        max_grad_norm: float | None = None,
        accumulate: int = 1,
        group: Any = None,
        weights: str | os.PathLike[str] | None = None,
    ) -> TrainStep:
        """One graph for `loss_fn(model, *batch)`, its gradients and the optimizer's update.

        An update takes the mean gradient of `accumulate` calls and of the ranks of `group`, and
        clips that to `max_grad_norm`. All ranks start from the weights of the group's first.
        From now on, reading `model` and `optimizer` gives the Session's values, and what is written
        to them reaches the next call.
        """
        check_step(model, loss_fn, optimizer, max_grad_norm, accumulate)
        model = uncompiled(model)
        ranks = None if group is None else self._group(group)
        with self._loader.lock, self._adding(name, prefix) as label:
            declarations = declarations_of(model)
            source = open_loss(model, loss_fn, self.device, self.options.strict, self._peers)
            with with_weights(model, declarations, weights) as declared:
                binder = self._bind(label, declared, prefix, share=False)
            training = TrainingState(
                self._copies, label, model, optimizer, prefix, binder.variables
            )
            if ranks:
                sent = {
                    x.name: binder.variables[x.name] for x in declarations if not x.is_transient
                }
                broadcast(self._store, sent, ranks.ranks[0], ranks)
            step = TrainStep(
                label, source, training, self._loader, (max_grad_norm, accumulate), ranks
            )
            uninterrupted(self._admit, binder, step, training.attach)
        return step

    def add_generator(
        self,
        model: nn.Module,
        name: str | None = None,
        prefix: str = "",
        share: bool = False,
        max_length: int | None = None,
        weights: str | os.PathLike[str] | None = None,
    ) -> Generator:
        """Takes a causal language model or an encoder-decoder of transformers, or peft's wrapper.

        Its variables are as `add_graph`'s. The cache grows up to `max_length` tokens of a sequence,
        or the model's limit.
        """
        model = uncompiled(model)
        check_generates(model, max_length)
        with self._loader.lock, self._adding(name, prefix) as label:
            with with_weights(model, declarations_of(model), weights) as declared:
                binder = self._bind(label, declared, prefix, share)
            if weights is not None:
                read_generation_config(model, weights)
            generator = generator_of(model, label, binder.variables, self._loader, max_length)
            uninterrupted(self._admit, binder, generator)
        return generator

    def _bind(
        self, graph: str, declarations: Sequence[Declaration], prefix: str, share: bool
    ) -> VariableBinder:
        binder = VariableBinder(self._store, self._origins, graph, declarations, prefix, share)
        binder.choose_precisions(self._loader.precision)
        return binder

    def _admit(
        self, binder: VariableBinder, graph: Graph, then: Callable[[], None] = lambda: None
    ) -> None:
        binder.commit()
        then()
        graph._prefix = binder.prefix
        self._graphs[graph.name] = graph

    @contextmanager
    def _adding(self, name: str | None, prefix: str) -> Iterator[str]:
        """Gives the new graph's name. The caller holds the loader's lock."""
        if not isinstance(prefix, str) or not isinstance(name, str | None):
            raise Error(f"name and prefix are strings, not {name!r} and {prefix!r}")
        self._store.check_open()
        number = next(n for n in count(self._next_number) if f"graph{n}" not in self._graphs)
        label = f"graph{number}" if name is None else name
        if label in self._graphs:
            raise Error(f"there is a graph {label!r} already", hint="choose another name")
        self._engine.add_graph(label)
        try:
            yield label
        except BaseException:
            self._engine.remove_graph(label)
            raise
        if name is None:
            self._next_number = number + 1

    def remove_graph(self, graph: Graph | str) -> None:
        """Frees its builds, and the derived variables that only it used. Variables stay."""
        with self._loader.lock, self._store.lock.exclusive:
            self._store.check_open()
            name = getattr(graph, "name", graph)
            if not isinstance(name, str) or graph not in (name, self._graphs.get(name)):
                raise Error(f"{graph!r} is not in this Session")
            if name not in self._graphs:
                raise unknown("graph", name, self._graphs)
            uninterrupted(self._remove, name)

    def _remove(self, name: str) -> None:
        self._graphs[name]._retire()
        del self._graphs[name]
        self._engine.remove_graph(name)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Copies of the variables under `prefix`, named without it, all from one instant."""
        return state.state_dict(self._store, prefix)

    def load_state_dict(
        self, state_dict: Mapping[str, state.StateValue], strict: bool = True, prefix: str = ""
    ) -> state.IncompatibleKeys:
        """Writes each value to the variable `prefix` + key: all of them at one instant, or none."""
        return state.load_state_dict(self._store, state_dict, strict, prefix)

    def reset(self, prefix: str = "") -> None:
        """Gives the buffers that are not persistent, such as a KV cache, their first values."""
        state.reset(self._store, prefix)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graphs and all variables, from one instant, for `transroad.load`."""
        self._take_snapshot(lambda x: archive.write(path, x.manifest.to_json(), x.tensors))

    def snapshot(self) -> Snapshot:
        """What `save` writes, in memory."""
        return self._take_snapshot(Snapshot.in_memory)

    def _take_snapshot(self, use: Callable[[Snapshot], T]) -> T:
        graphs = list(self._graphs.values())
        if self.options.needs_variables:
            for graph in graphs:
                graph._quantize()
        return take_snapshot(self._loader, graphs, use)

    def restore(self, snapshot: Snapshot, label: str = "the snapshot") -> None:
        """Gives an empty Session the snapshot's variables and graphs. If that fails, close it.

        `label` names the snapshot in errors.
        """
        with self._loader.lock:
            self._store.check_open()
            if self._graphs or self._store.variables:
                raise Error("only an empty Session can be restored", hint="open a new one")
            default_group = partial(self._group, None)
            restorer = Restorer(snapshot, label, self._loader, self._copies, default_group)
            restorer.add_variables()
            for saved in snapshot.manifest.graphs:
                with self._adding(saved.name, "") as name:
                    self._graphs[name] = restorer.graph(saved)

    def broadcast(self, src: int = 0, group: Any = None, prefix: str = "") -> None:
        """Gives each rank of `group` the `state_dict(prefix)` of `src`: all of it, or none."""
        variables: Mapping[str, StoredVariable] | Error
        try:
            variables = state.variables_under(self._store, prefix, Role.STATE)
        except Error as error:
            variables = error
        broadcast(self._store, variables, src, self._group(group))

    def _group(self, group: Any) -> Communicator:
        """Kept, since on GPUs each has a communicator of its own."""
        key = group_or_default(group)
        if key not in self._groups:
            self._groups[key] = Communicator(key, self.device)
        return self._groups[key]

    @property
    def variable_bytes(self) -> int:
        """The memory of its variables, derived ones included."""
        return self._store.nbytes

    def close(self) -> None:
        """Waits for running calls, gives trained modules their values, and frees all else."""
        with self._loader.lock, self._store.lock.exclusive:
            uninterrupted(self._close)

    def _close(self) -> None:
        for name in list(self._graphs):
            self._remove(name)
        self._copies.close()
        self._store.close()
        self._converter.clear()
        self._codec.clear()
        self._groups.clear()
        self._origins = Origins()
        self._engine.finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _variable(store: Store, name: str, stored: StoredVariable) -> Variable:
    return Variable(name, store, stored)


def _checked_example(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    match example:
        case None:
            return None
        case [tuple() | list() as args, Mapping() | None as kwargs]:
            return tuple(args), dict(kwargs or {})
    raise Error("an example is a pair of arguments and keywords", hint="as in example=((x,), {})")
