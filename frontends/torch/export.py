"""Traces a module for one kind of call, with its parameters and buffers as variables."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from transroad.frontends.source import Expected
from transroad.frontends.torch.calling import Argument, Export, as_export
from transroad.frontends.torch.capture import functional
from transroad.frontends.torch.guards import dynamic_axes_of
from transroad.frontends.torch.nodes import example
from transroad.frontends.torch.originals import Originals
from transroad.frontends.torch.watching import Watch
from transroad.support.dtypes import as_dtype
from transroad.support.errors import CaptureFault, Error, InputError
from transroad.support.index import Size, var
from transroad.support.layout import TensorSpec


def export(
    module: nn.Module,
    originals: Originals,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dynamic_shapes: Any,
    place: torch.device,
    strict: bool,
) -> Export:
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(place.type, enabled=False):
        try:
            with Watch(is_export=True) as watch:
                program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
            gm = functional(
                program.graph_module, [*map(example, _placeholders(program.graph_module))]
            )
        except CaptureFault as error:  # fx may have added its own node to the text
            raise CaptureFault(error.message, hint=error.hint) from None
        except Exception as error:  # tracing runs the user's code, which may raise anything
            hint = "check that the model takes them, and that torch.export can trace it"
            reason = str(error).strip().split("\n\n")[0]
            if reason.startswith("Guard failed"):
                hint = "export it again, with dynamic_shapes for the sizes that vary"
                raise InputError(
                    f"the program does not take these inputs. {reason}", hint=hint
                ) from None
            message = f"cannot trace the model on these inputs: {type(error).__name__}: {reason}"
            raise Error(message, hint=hint) from error
        arguments = list(_arguments(program, gm, originals))
        return as_export(gm, arguments, program.call_spec.out_spec, originals, watch, strict)


def dynamic_axes(program: ExportedProgram) -> set[tuple[int, int]]:
    return dynamic_axes_of(_user_tensors(program, program.graph_module))


def expected_inputs(program: ExportedProgram) -> tuple[Expected, dict[str, Any]]:
    """Its tensors, and an example of each leaf of a call."""
    pairs = zip(
        program.graph_signature.input_specs, _placeholders(program.graph_module), strict=True
    )
    leaves = {x.name: example(x) for spec, x in pairs if spec.kind is InputKind.USER_INPUT}
    specs, typical = {}, dict[str, int]()
    for name, tensor in leaves.items():
        if isinstance(tensor, Tensor):
            sizes = tuple(_declared_size(n, typical) for n in tensor.shape)
            specs[name] = TensorSpec(as_dtype(tensor.dtype), sizes)
    return Expected(specs, typical), leaves


def _declared_size(size: Any, typical: dict[str, int]) -> Size:
    """A derived `Dim`, such as `2 * n + 1`, keeps its root. That is added to `typical`."""
    if isinstance(size, int):
        return size
    base, rest = size.node.expr.as_coeff_Add()
    step, root = rest.as_coeff_Mul()
    hint = size.node.hint
    typical[str(root)] = (hint - int(base)) // int(step) if hint else 2
    return int(step) * var(str(root)) + int(base)


def _user_tensors(program: ExportedProgram, gm: GraphModule) -> list[Node]:
    pairs = zip(program.graph_signature.input_specs, _placeholders(gm), strict=True)
    users = (node for spec, node in pairs if spec.kind is InputKind.USER_INPUT)
    return [node for node in users if isinstance(example(node), Tensor)]


def _placeholders(gm: GraphModule) -> list[Node]:
    return list(gm.graph.find_nodes(op="placeholder"))


def _arguments(
    program: ExportedProgram, gm: GraphModule, originals: Originals
) -> Iterator[Argument]:
    tensors, constants = _user_tensors(program, gm), {**program.state_dict, **program.constants}
    for spec, node in zip(program.graph_signature.input_specs, _placeholders(gm), strict=True):
        if spec.target in originals.names:
            yield Argument(variable=spec.target)
        elif node in tensors:
            yield Argument(position=tensors.index(node))
        else:
            yield Argument(constant=constants.get(str(spec.target)), attribute=spec.target)
