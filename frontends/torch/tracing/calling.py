"""A functional graph of a module as a Session's graph: its variables and its call."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from transroad.frontends.source import Function, Link
from transroad.frontends.torch.arguments import path_name
from transroad.frontends.torch.importing.importer import Imported, import_graph
from transroad.frontends.torch.internals import fake_mode_of, pytree
from transroad.frontends.torch.nodes import VARIABLE, aten, example, gradient, mutated_inputs
from transroad.frontends.torch.provenance import INPUT_NAME
from transroad.frontends.torch.python.originals import Originals
from transroad.frontends.torch.python.state import PythonState
from transroad.frontends.torch.tracing.context import TraceContext
from transroad.frontends.torch.tracing.guards import Axes, Shapes, dynamic_axes_of, shape_guard_of
from transroad.support.dtypes import DType
from transroad.support.errors import Error, IndexOutOfRange, OperatorFailed, OverlappingInputs
from transroad.support.utils.overlap import first_overlap, repeats_elements


@dataclass(frozen=True)
class Captured:
    """A functional graph whose variables are marked, before it becomes IR."""

    graph: GraphModule
    arguments: Sequence["Argument"]
    inputs: Sequence[str]
    outputs: Sequence[str]
    python: PythonState
    assigned: Sequence[str]
    """The variables that it writes."""
    written: Sequence[int]
    """The positions of the tensors that it writes."""
    tensors: Sequence[Node]
    """The placeholders of the call's tensors."""


@dataclass(frozen=True)
class Export(Captured):
    """All that tracing a module for one call has found."""

    imported: Imported
    link: Link
    differentiated: Sequence[int]
    dynamic_axes: Axes
    accepts: Callable[[Shapes], bool]
    depends_on_strides: bool
    """Whether it holds only for the strides that were traced. Otherwise inputs are made dense."""


@dataclass(frozen=True)
class Argument:
    """Where an input of the functional graph comes from."""

    position: int | None = None
    """Among the call's tensors, after which come those that are lifted from Python's state."""
    variable: str | None = None
    constant: Any = None
    attribute: str | None = None
    """The name of a constant or a lifted tensor."""


def arguments_of(tracing: TraceContext) -> list[Argument]:
    """For the inputs that `tracing` takes. A lifted tensor that nothing has used gets none."""
    count = len(tracing.batch)
    positions = {id(tensor): count + at for at, tensor in enumerate(tracing.used)}
    names = (tracing.originals.name_of(tensor) or "a tensor" for tensor in tracing.lifted)
    pairs = zip(tracing.lifted, names, strict=True)
    return [
        *(Argument(variable=name) for name in tracing.variables),
        *(Argument(positions.get(id(tensor)), attribute=name) for tensor, name in pairs),
        *map(Argument, range(count)),
    ]


def as_captured(gm: GraphModule, arguments: Sequence[Argument], tracing: TraceContext) -> Captured:
    """`arguments` go with the placeholders of `gm`."""
    placeholders = dict(zip(gm.graph.find_nodes(op="placeholder"), arguments, strict=True))
    mutated, out_spec = mutated_inputs(gm.graph), tracing.out_spec
    _check_constants(gm, arguments, tracing)
    _refuse_overlaps(gm, arguments, tracing.originals)
    changed = [x for node, x in placeholders.items() if node in mutated]
    paths, _ = pytree.tree_flatten_with_path(out_spec.unflatten(range(out_spec.num_leaves)))
    return Captured(
        graph=gm,
        arguments=arguments,
        inputs=tuple(tracing.names),
        outputs=tuple(_output_name(path) for path, _ in paths),
        python=tracing.python,
        assigned=[x.variable for x in changed if x.variable is not None],
        written=[x.position for x in changed if x.position is not None],
        tensors=_prepare_inputs(placeholders, mutated, tracing.names),
    )


def as_export(
    gm: GraphModule, arguments: Sequence[Argument], tracing: TraceContext, strict: bool
) -> Export:
    captured, out_spec = as_captured(gm, arguments, tracing), tracing.out_spec
    pairs = zip(gm.graph.find_nodes(op="placeholder"), arguments, strict=True)
    sources = [argument for node, argument in pairs if VARIABLE not in node.meta]
    imported = import_graph(gm, strict=strict)

    tensors, written = captured.tensors, captured.written
    is_strided = not all(example(node).is_contiguous() for node in tensors)
    strided = len(tensors) if is_strided else 0
    has_extras = captured.python.has_effects or bool(tracing.differentiated)

    def link(functions: Mapping[str, Function], storage: Callable[[str], Tensor]) -> Any:
        run = imported.link(functions)
        if imported.fallbacks:
            run = _with_pytorch(imported.device.type)(run)
        return _LinkedGraph(run, sources, storage, written, out_spec, strided, has_extras)

    return Export(
        **vars(captured),
        imported=imported,
        link=link,
        differentiated=tracing.differentiated,
        dynamic_axes=dynamic_axes_of(tensors),
        accepts=shape_guard_of([example(node) for node in tensors]),
        depends_on_strides=tracing.watch.depends_on_strides or any(map(_is_rebound, tensors)),
    )


def _check_constants(gm: GraphModule, arguments: Sequence[Argument], tracing: TraceContext) -> None:
    """Refuses those that share memory with a variable, and guards on the others' identity."""
    held = [attrgetter(str(node.target))(gm) for node in gm.graph.find_nodes(op="get_attr")]
    for constant in (*held, *(x.constant for x in arguments)):
        tracing.originals.refuse(constant)
        tracing.python.pin(constant)
    for tensor in tracing.used:
        tracing.originals.refuse(tensor)


def _prepare_inputs(
    placeholders: Mapping[Node, Argument], mutated: Collection[Node], names: Sequence[str]
) -> list[Node]:
    """Marks the variables, and gives the call's tensors their `names`. Returns those tensors."""
    tensors: list[Node] = []
    for node, argument in placeholders.items():
        name = argument.variable or argument.attribute
        if name and _is_rebound(node):
            raise Error(f"the model calls set_ on {name!r}", hint="write into it with copy_")
        if argument.variable is not None:
            _mark_variable(node, argument.variable)
        elif name is None:
            node.meta[INPUT_NAME] = names[len(tensors)]
            tensors.append(node)
        elif node in mutated and argument.position is None:
            message = "the model writes to a tensor that a trace cannot follow"
            raise Error(message, hint="make that a buffer, with register_buffer")
        elif isinstance(example(node), Tensor):
            _copy_for_readers(node, name)
    return tensors


def _is_rebound(node: Node) -> bool:
    """Whether `set_` points it at other memory. On a copy, the caller would not see that."""
    return any(x.target is aten.set_.source_Tensor and x.args[0] is node for x in node.users)


def _refuse_overlaps(gm: GraphModule, arguments: Sequence[Argument], originals: Originals) -> None:
    pairs = zip(gm.graph.find_nodes(op="placeholder"), arguments, strict=True)
    names = {node: x.variable or x.attribute for node, x in pairs if node.users}
    trained = {node.args[0] for node in gm.graph.find_nodes(op="call_function", target=gradient)}
    assigned = mutated_inputs(gm.graph)
    for node, name in names.items():
        if node in assigned or node in trained:
            originals.refuse_write(name, names.values(), is_update=node not in assigned)


@contextmanager
def _with_pytorch(device: str) -> Iterator[None]:
    """Around a call that has fallbacks."""
    hint = "check the inputs' dtypes and values; graph.explain() lists what PyTorch runs"
    try:
        with torch.no_grad(), torch.autocast(device, enabled=False):
            yield
    except (Error, torch.OutOfMemoryError):
        raise
    except (IndexError, RuntimeError) as error:
        kind = IndexOutOfRange if isinstance(error, IndexError) else OperatorFailed
        raise kind(f"an operator failed in PyTorch: {error}", hint=hint) from error


def _mark_variable(node: Node, name: str) -> None:
    """One of a dtype that the IR lacks stays an input, which the glue gives."""
    _copy_for_readers(node, name)
    if str(example(node).dtype).removeprefix("torch.") in DType.__members__:
        node.meta[VARIABLE] = name


def _copy_for_readers(node: Node, name: str) -> None:
    """Gives each reader a clone, so that no result aliases the tensor. A fused clone is free."""
    graph, tensor = node.graph, example(node)
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    first_write = min(writes, default=graph.output_node())
    for user in list(node.users):
        is_write = user.target is aten.copy_.default and user.args[0] is node
        if is_write:
            user.replace_all_uses_with(user.args[1])  # type: ignore[arg-type]
            continue
        if user.target is gradient and user.args[0] is node:
            continue
        with graph.inserting_before(min(user, first_write)):  # it reads the old contents
            read = graph.call_function(aten.clone.default, (node,))
        with fake_mode_of(tensor):
            read.meta = {"val": tensor.clone(), INPUT_NAME: name.rpartition(".")[2]}
        user.replace_input_with(node, read)


def _output_name(path: Sequence[Any]) -> str:
    name = path_name(path)
    return name if name and not name[0].isdigit() else f"output{name or 0}"


class _LinkedGraph:
    def __init__(
        self,
        run: Callable[..., Any],
        sources: Sequence[Argument],
        storage: Callable[[str], Tensor],
        written: Sequence[int],
        out_spec: pytree.TreeSpec,
        strided: int,
        has_extras: bool,
    ):
        """The first `strided` tensors keep their strides. Extra results come in a second list."""
        self._run = run
        self._written = written
        self._strided = strided
        self._out_spec = out_spec
        self._has_extras = has_extras
        self._is_single = out_spec.is_leaf() and not has_extras
        self._bound = [x.constant if x.variable is None else storage(x.variable) for x in sources]
        slots = {x.position: slot for slot, x in enumerate(sources) if x.position is not None}
        self._slots = [slots[position] for position in sorted(slots)]

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if self._written:
            self._check_written(tensors)
        arguments = self._bound.copy()
        for slot, tensor in zip(self._slots, tensors, strict=True):
            arguments[slot] = tensor.contiguous() if not self._strided else tensor
        if self._strided:
            for slot in self._slots[self._strided :]:
                arguments[slot] = arguments[slot].contiguous()
        results = self._run(*arguments)
        for position in self._written:
            given = tensors[position]
            used = arguments[self._slots[position]]
            if used is not given:
                given.copy_(used)
            torch.autograd.graph.increment_version(given)
            results = [given if result is used else result for result in results]
        if self._is_single:
            return results[0]
        count = self._out_spec.num_leaves
        own = self._out_spec.unflatten(results[:count])
        return (own, results[count:]) if self._has_extras else own

    def _check_written(self, tensors: Sequence[Tensor]) -> None:
        if first_overlap(tensors, self._written):
            message = "the model writes to an input that shares memory with another"
            raise OverlappingInputs(message, hint="pass a clone of one of them")
        if any(repeats_elements(tensors[position]) for position in self._written):
            message = "the model writes to an input whose elements share memory"
            raise OverlappingInputs(message, hint="pass a clone of it")
