"""Traces attention so that its backward pass needs no scores and no mask from the forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

import torch
from torch import Tensor
from torch.backends import cuda
from torch.fx import Graph, Node
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from transroad.frontends.torch import internals, nodes
from transroad.frontends.torch.capture.partitioning import recompute
from transroad.frontends.torch.nodes import aten, example

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@contextmanager
def differentiable_attention(device_type: str = "cuda") -> Iterator[None]:
    """While AOTAutograd traces, attention on such a device is the CPU's operator, or plain math.

    CUDA's operators save, for their backward passes, what only those can read, and leave a mask
    that is expanded to plain math in float32. The CPU's saves the log-sum-exp, and is lowered for
    any device. Only a kernel of the dispatcher sees the calls inside `nn.MultiheadAttention`, and
    sees them after autocast.
    """
    operator = aten.scaled_dot_product_attention.default
    key = getattr(torch.DispatchKey, f"Autograd{device_type.upper()}")
    if key in operator.py_kernels:
        yield
        return
    operator.py_impl(key)(_attention)
    try:
        yield
    finally:
        del operator.py_kernels[key]
        internals.forget_kernels(operator)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    # A model asks for plain math to take a second derivative.
    is_allowed = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    fits = _are_heads(query, key, value, enable_gqa) and not dropout_p
    if attn_mask is not None:
        is_known = attn_mask.dtype in (torch.bool, torch.float32, query.dtype)
        fits = fits and is_known and not attn_mask.requires_grad and not is_causal
    if not (fits and (is_allowed or cuda.cudnn_sdp_enabled())):
        operands = query, key, value, attn_mask, dropout_p, is_causal
        with sdpa_kernel(SDPBackend.MATH):
            plain: Tensor = aten.scaled_dot_product_attention.default.decompose(
                *operands, scale=scale, enable_gqa=enable_gqa
            )
        return plain
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -inf)
    depth, width = int(query.shape[-1]), int(value.shape[-1])
    if depth != width:  # The operator takes one width for all three.
        scale = depth**-0.5 if scale is None else scale
        widest = max(depth, width)
        query, key, value = (F.pad(x, (0, widest - x.shape[-1])) for x in (query, key, value))
    result: Tensor = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale
    )[0]
    return result if width >= depth else result[..., :width].contiguous()


def _are_heads(query: Tensor, key: Tensor, value: Tensor, may_share: bool) -> bool:
    """Whether all are `[batch, heads, length, width]`, with nothing to broadcast."""
    operands = query, key, value
    if not all(x.ndim == 4 and x.dtype is query.dtype and x.numel() > 0 for x in operands):
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    is_paired = heads % key_heads == 0 if may_share else heads == key_heads
    fits = query.shape[::3] == key.shape[::3] and key.shape[:3] == value.shape[:3]
    return bool(query.dtype in _DTYPES and is_paired and fits)


def recompute_masks(graph: Graph) -> None:
    """Marks the arithmetic that makes a mask of rows and columns, so that only those are saved."""
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    masks = {x.kwargs.get("attn_mask") for x in graph.nodes if x.target is backward}
    overwritten = nodes.mutated_inputs(graph)
    chosen = (_arithmetic_of(mask, overwritten) for mask in masks if isinstance(mask, Node))
    recompute(graph, set[Node]().union(*chosen))


def _arithmetic_of(mask: Node, overwritten: set[Node]) -> set[Node]:
    """None of it, if it starts from a matrix, or from what the backward pass finds changed."""
    found: set[Node] = set()
    todo = [mask]
    while todo:
        if nodes.owner(node := todo.pop()) in overwritten:
            return set()
        if node in found or not _is_matrix(example(node)):
            continue
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not (is_pointwise or nodes.is_view(node) or node.target is aten._to_copy.default):
            return set()
        found.add(node)
        todo += node.all_input_nodes
    return found


def _is_matrix(value: object) -> bool:
    sides = value.shape[-2:] if isinstance(value, Tensor) else ()
    return len(sides) == 2 and not any(isinstance(n, int) and n == 1 for n in sides)
