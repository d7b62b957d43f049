"""From the graph that Dynamo hands a backend to functional graphs of Core ATen operators."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import SymInt
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.aot_autograd import make_boxed_func  # type: ignore[attr-defined]
from torch._guards import CompileContext
from torch.fx import GraphModule

from transroad.frontends.torch.nodes import aten, example
from transroad.frontends.torch.provenance import INPUT_NAME, operator_of

Compile: TypeAlias = Callable[[GraphModule, Sequence[Any], bool], Callable[..., Any]]
"""Takes an ATen graph, its fake inputs, and whether it is a backward pass."""


def capture(gm: GraphModule, example_inputs: Sequence[Any], compile: Compile) -> Callable[..., Any]:
    """`gm` as a callable that runs what `compile` makes of its forward and backward graphs.

    A backward graph is compiled when it is first needed. The inputs that a forward graph mutates
    are written by `copy_` nodes at its end.
    """
    names = [_users_name(node.name) for node in gm.graph.find_nodes(op="placeholder")]

    def compiler(graph: GraphModule, inputs: Sequence[Any], is_backward: bool) -> Any:
        if not is_backward:
            _name_inputs(graph, names)
            _fix_heads(graph)
        return make_boxed_func(compile(graph, inputs, is_backward))

    backend = aot_autograd(
        fw_compiler=partial(compiler, is_backward=False),
        bw_compiler=partial(compiler, is_backward=True),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    return backend(gm, example_inputs)


def graph_name() -> str:
    """Dynamo's name for the graph that is being compiled, as in `frame0_1`."""
    return f"frame{CompileContext.current_compile_id()}".replace("/", "_")


def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own way down to Core ATen, except that attention keeps its name."""
    table = dict(core_aten_decompositions().items())
    table.update(get_decompositions([aten.grid_sampler_2d]))
    for operator in get_decompositions([aten.linspace, aten.logspace]).keys() & table.keys():
        table[operator] = partial(_for_floats_only, table[operator])
    for name in ("scaled_dot_product_attention", "_scaled_dot_product_flash_attention_for_cpu"):
        table.pop(getattr(aten, name).default, None)
    return table


def _for_floats_only(decompose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With an integer dtype, these decompositions round differently from their operators."""
    dtype = kwargs.get("dtype") or torch.get_default_dtype()
    return decompose(*args, **kwargs) if dtype.is_floating_point else NotImplemented


def _fix_heads(gm: GraphModule) -> None:
    """An attention kernel is built for one number and size of heads, so have Dynamo guard them."""
    for node in gm.graph.nodes:
        if operator_of(node).startswith("aten._scaled_dot_product_"):
            for size in (n for x in node.args[:3] for n in example(x).shape[-3::2]):
                if isinstance(size, SymInt) and size.node.has_hint():
                    int(size)


def _name_inputs(gm: GraphModule, names: Sequence[str]) -> None:
    for node in gm.graph.find_nodes(op="placeholder"):
        if isinstance(origin := node.meta.get("desc"), PlainAOTInput) and origin.idx < len(names):
            node.meta[INPUT_NAME] = names[origin.idx]


def _users_name(name: str) -> str:
    """`l_self_modules_fc_parameters_weight_` is `fc_weight`."""
    return re.sub(r"^l_(self_)?|(?<=_)(modules|parameters|buffers)_", "", name, flags=re.I)
