"""Traces a module for one kind of call, with its parameters and buffers as variables."""

from collections.abc import Iterator, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node
from torch.hub import tqdm  # type: ignore[attr-defined]

from transroad.frontends.source import Expected
from transroad.frontends.torch import internals
from transroad.frontends.torch.capture.aot import functional
from transroad.frontends.torch.nodes import example
from transroad.frontends.torch.tracing.calling import Argument, Export, arguments_of, as_export
from transroad.frontends.torch.tracing.context import MoreInputs, TraceContext
from transroad.frontends.torch.tracing.guards import dynamic_axes_of
from transroad.support.dtypes import as_dtype
from transroad.support.errors import Error, InputError
from transroad.support.index import Size, var
from transroad.support.layout import TensorSpec


class _Flat(nn.Module):
    """What `torch.export` sees. Tensors go in and out, and all that is Python's stays outside."""

    def __init__(self, tracing: TraceContext, is_program: bool):
        super().__init__()
        self._is_program = is_program
        self._tracing = tracing
        examples = tracing.examples()
        self._state_count = len(examples)
        variables = [*tracing.variables.values()]
        for number, tensor in enumerate(examples):
            if number < len(variables) and isinstance(variables[number], nn.Parameter):
                self.register_parameter(f"state{number}", nn.Parameter(tensor, False))
            else:
                self.register_buffer(f"state{number}", tensor)

    def run(self, batch: list[Tensor]) -> list[Any]:
        module = self._tracing.module
        state = [getattr(self, f"state{number}") for number in range(self._state_count)]
        function = partial(_interpret, module) if self._is_program else module
        return self._tracing.run([*state, *batch], function, is_export=True)

    forward = run  # PyTorch would give a frame named `forward` as a location in the model


def _interpret(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Node by node, an exported program keeps the lines of the model that it was made from."""
    for hook in internals.forward_pre_hooks(module):  # they check the inputs
        hook(module, args, kwargs)
    with fx.traceback.preserve_node_meta():
        return fx.Interpreter(module).run(*signature(module.forward).bind(*args, **kwargs).args)


def export(
    tracing: TraceContext, dynamic_shapes: Sequence[Any] | None, is_program: bool, strict: bool
) -> Export:
    """`dynamic_shapes` has an entry for each of the call's tensors."""
    # `fx.Interpreter` makes a progress bar. A process's first one gives its lock a random name,
    # which would count as a draw of the model's.
    tqdm(disable=True)
    try:
        shapes = dynamic_shapes and ([*dynamic_shapes],)
        with internals.tracing_into_wrappers():
            program = torch.export.export(
                _Flat(tracing, is_program),
                ([x.detach() for x in tracing.batch],),
                dynamic_shapes=shapes or None,
            )
        gm = functional(program.graph_module, [*map(example, _placeholders(program.graph_module))])
    except MoreInputs:
        raise
    except Error as error:  # fx may have added its own node to the text
        raise type(error)(error.message, where=error.where, hint=error.hint) from None
    except Exception as error:  # tracing runs the user's code, which may raise anything
        hint = "check that the model takes them, and that torch.export can trace it"
        reason = str(error).strip().split("\n\n")[0]
        if internals.is_guard_failure(reason):
            hint = "export it again, with dynamic_shapes for the sizes that vary"
            raise InputError(
                f"the program does not take these inputs. {reason}", hint=hint
            ) from None
        message = f"cannot trace the model on these inputs: {type(error).__name__}: {reason}"
        raise Error(message, hint=hint) from error
    return as_export(gm, [*_arguments(program, tracing)], tracing, strict)


def _arguments(program: ExportedProgram, tracing: TraceContext) -> Iterator[Argument]:
    arguments = arguments_of(tracing)
    constants = {**program.state_dict, **program.constants}
    count = len(arguments) - len(tracing.batch)
    state = {f"state{i}": x for i, x in enumerate(arguments[:count])}
    batch = iter(arguments[count:])
    for spec in program.graph_signature.input_specs:
        if spec.kind is InputKind.USER_INPUT:
            yield next(batch)
        else:
            name = str(spec.target)
            yield state.get(name) or Argument(constant=constants.get(name), attribute=name)


def dynamic_axes(program: ExportedProgram) -> set[tuple[int, int]]:
    return dynamic_axes_of(_user_tensors(program, program.graph_module))


def expected_inputs(program: ExportedProgram) -> tuple[Expected, dict[str, Any]]:
    """Its tensors, and an example of each leaf of a call."""
    pairs = zip(
        program.graph_signature.input_specs, _placeholders(program.graph_module), strict=True
    )
    leaves = {x.name: example(x) for spec, x in pairs if spec.kind is InputKind.USER_INPUT}
    specs, size_hints = {}, dict[str, int]()
    for name, tensor in leaves.items():
        if isinstance(tensor, Tensor):
            sizes = tuple(_declared_size(n, size_hints) for n in tensor.shape)
            specs[name] = TensorSpec(as_dtype(tensor.dtype), sizes)
    return Expected(specs, size_hints), leaves


def _declared_size(size: Any, size_hints: dict[str, int]) -> Size:
    """A derived `Dim`, such as `2 * n + 1`, keeps its root. Its hint is added to the others."""
    if isinstance(size, int):
        return size
    base, rest = internals.expression_of(size).as_coeff_Add()
    step, root = rest.as_coeff_Mul()
    hint = internals.hint_of(size)
    size_hints[str(root)] = (hint - int(base)) // int(step) if hint else 2
    return int(step) * var(str(root)) + int(base)


def _user_tensors(program: ExportedProgram, gm: GraphModule) -> list[Node]:
    pairs = zip(program.graph_signature.input_specs, _placeholders(gm), strict=True)
    users = (node for spec, node in pairs if spec.kind is InputKind.USER_INPUT)
    return [node for node in users if isinstance(example(node), Tensor)]


def _placeholders(gm: GraphModule) -> list[Node]:
    return list(gm.graph.find_nodes(op="placeholder"))
