"""From the graph that Dynamo hands a backend to functional graphs of Core ATen operators."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from types import MappingProxyType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from transroad.frontends.torch import internals
from transroad.frontends.torch.capture.aliasing import WRITTEN_OVERLAP
from transroad.frontends.torch.capture.attention import differentiable_attention, recompute_masks
from transroad.frontends.torch.capture.autocast import marking_autocast, open_autocasts
from transroad.frontends.torch.capture.dequantizing import recompute_weights
from transroad.frontends.torch.capture.resampling import resize_linear, resize_nearest, sample_grid
from transroad.frontends.torch.capture.saved_layouts import expect_channels_last, save_channels_last
from transroad.frontends.torch.capture.unfolding import plain_unfolds
from transroad.frontends.torch.nodes import aten
from transroad.frontends.torch.provenance import INPUT_NAME
from transroad.support.errors import CaptureFault

Compile: TypeAlias = Callable[[GraphModule, Sequence[Any], bool], Callable[..., Any]]
"""Takes an ATen graph, its fake inputs, and whether it is a backward pass."""

_ALSO_DECOMPOSED = (
    "_batch_norm_no_update",
    "_batch_norm_with_update_functional",
    "_softmax_backward_data",
    "addmv",
    "batch_norm_backward",
    "native_batch_norm_backward",
    "native_group_norm_backward",
    "native_layer_norm_backward",
    "dist",
    "grid_sampler_2d",
    "narrow_copy",
    "unbind_copy",
    "upsample_bicubic2d",
)
_KEPT_WHOLE = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "scaled_dot_product_attention",
    "bernoulli",  # Its decomposition draws through PyTorch.
    # Their decompositions treat negative indices alike, and only the last may have them.
    "index_add",
    "index_copy",
    "index_fill",
    "take",  # Its decomposition fails on a 0-d index.
)


def capture(
    gm: GraphModule, example_inputs: Sequence[Any], compile: Compile, outer_autocasts: int = 0
) -> Callable[..., Any]:
    """`gm` as a callable that runs what `compile` makes of its forward and backward graphs.

    A backward graph is compiled when it is first needed. The inputs that a forward graph mutates
    are written by `copy_` nodes at its end. `outer_autocasts` counts the open `torch.autocast`
    blocks that are not the model's.
    """
    names = [_users_name(node.name) for node in gm.graph.find_nodes(op="placeholder")]
    saved: set[str] = set()

    def compiler(graph: GraphModule, inputs: Sequence[Any], is_backward: bool) -> Any:
        if is_backward:
            expect_channels_last(graph, saved)
        else:
            _name_inputs(graph, names)
            saved.update(save_channels_last(graph))
        return compile(graph, inputs, is_backward)

    is_on_cuda = any(isinstance(x, Tensor) and x.is_cuda for x in example_inputs)
    attention = differentiable_attention() if is_on_cuda else nullcontext()
    resizing = internals.resizing_by(resize_nearest, resize_linear)
    with attention, resizing, plain_unfolds(gm), marking_autocast(gm, outer_autocasts):
        try:
            return internals.to_aten(gm, example_inputs, compiler, decompositions(), _save_less)
        except RuntimeError as error:
            if not internals.is_from_comparing_overlaps(error):
                raise
            cause, hint = WRITTEN_OVERLAP
            raise CaptureFault(cause, hint=hint) from error


def _save_less(joint: Graph, weights: Sequence[Node]) -> None:
    recompute_weights(joint, weights)
    recompute_masks(joint)


def functional(gm: GraphModule, fakes: Sequence[Any]) -> GraphModule:
    """Outside Dynamo, the same kind of graph that `torch.compile` leads to."""
    graphs: list[GraphModule] = []
    left_to_caller: list[bool] = []

    def keep(graph: GraphModule, inputs: Sequence[Any], is_backward: bool) -> Callable[..., Any]:
        graphs.append(graph)
        left_to_caller.append(internals.returns_written_inputs())
        return graph

    with internals.tracing_alone(fakes):
        capture(gm, fakes, keep, open_autocasts())
    if left_to_caller[0]:
        raise CaptureFault(
            "the model changes the shape or the strides of an input or a buffer in place",
            hint="use a view, such as x = x.t() for x.t_()",
        )
    return graphs[0]


def traced_function(function: Callable[..., Any], fakes: Sequence[Any]) -> GraphModule:
    """As `functional`, of Python's code. It runs twice."""
    graph = Graph()
    inputs = [graph.placeholder(f"input{i}") for i in range(len(fakes))]
    graph.output(graph.call_function(function, tuple(inputs)))
    return functional(GraphModule(nn.Module(), graph), fakes)


def graph_name() -> str:
    """Dynamo's name for the graph that is being compiled, as in `frame0_1`."""
    return f"frame{internals.compile_id()}".replace("/", "_")


@cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """PyTorch's own way down to Core ATen, and a little further."""
    table = internals.core_decompositions()
    table |= internals.decompositions_of(getattr(aten, name) for name in _ALSO_DECOMPOSED)
    for operator in internals.decompositions_of([aten.linspace, aten.logspace]).keys() & table:
        table[operator] = partial(_for_floats_only, table[operator])
    table[aten.grid_sampler_2d.default] = partial(sample_grid, table[aten.grid_sampler_2d.default])
    for operator in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default):
        table[operator] = partial(_loss_in_float32, table[operator])
    table[aten.col2im.default] = partial(_fold, table[aten.col2im.default])
    table[aten._weight_norm_interface_backward.default] = _weight_norm_backward
    for packet in (getattr(aten, name) for name in _KEPT_WHOLE):
        for overload in packet.overloads():
            table.pop(getattr(packet, overload), None)
    return MappingProxyType(table)


def _for_floats_only(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With an integer dtype, these decompositions round differently from their operators."""
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    return decompose(*args, **kwargs) if dtype.is_floating_point else NotImplemented


def _loss_in_float32(
    decompose: Callable[..., Any], x: Tensor, target: Tensor, weight: Tensor | None, *rest: int
) -> tuple[Tensor, ...]:
    """These decompositions round a sum before they divide it, and in float16 it overflows."""
    wide = torch.promote_types(x.dtype, torch.float32)
    results = decompose(x.to(wide), target, None if weight is None else weight.to(wide), *rest)
    return tuple(result.to(x.dtype) for result in results)


def _fold(
    decompose: Callable[..., Tensor],
    x: Tensor,
    image: Sequence[int],
    taps: Sequence[int],
    dilations: Sequence[int],
    padding: Sequence[int],
    strides: Sequence[int],
) -> Tensor:
    """Patches that tile the image only move. The decomposition would add them up by a scatter."""
    steps = zip(image, taps, dilations, padding, strides, strict=True)
    tests = (x for n, t, d, p, s in steps for x in (n % t == 0, d == 1, p == 0, s == t))
    if not all(map(statically_known_true, tests)):
        return decompose(x, image, taps, dilations, padding, strides)
    outer = *x.shape[:-2], x.shape[-2] // (taps[0] * taps[1])
    patches = x.reshape(*outer, *taps, image[0] // taps[0], image[1] // taps[1])
    tiles = patches.movedim((-4, -3), (-3, -1)).clone(memory_format=torch.contiguous_format)
    return tiles.view(*outer, *image)


def _weight_norm_backward(
    slope: Tensor, direction: Tensor, length: Tensor, norm: Tensor, _dim: int
) -> tuple[Tensor, Tensor]:
    """PyTorch decomposes only the forward pass. `norm` is float32 if the others are bfloat16."""
    unit = direction / norm
    along = (slope * unit).sum_to_size(norm.shape)
    across = (slope - unit * along) * (length / norm)
    return across.to(direction.dtype), along.to(length.dtype)


def _name_inputs(gm: GraphModule, names: Sequence[str]) -> None:
    for node in gm.graph.find_nodes(op="placeholder"):
        if (position := internals.input_position(node)) is not None and position < len(names):
            node.meta[INPUT_NAME] = names[position]


def _users_name(name: str) -> str:
    """`l_self_modules_fc_parameters_weight_` is `fc_weight`."""
    return re.sub(r"^l_(self_)?|(?<=_)(modules|parameters|buffers)_", "", name, flags=re.I)
