"""A Session's graph computes no gradients of its inputs, and says so to whoever asks for one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from transroad.frontends.named import Outputs
from transroad.frontends.torch.internals import pytree, version_of
from transroad.support.errors import Error

_HINT = "detach its inputs, or use torch.compile for a model that gradients pass through"


def refuse_tangents(tensors: Sequence[Tensor]) -> None:
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise Error("a Session's graph cannot carry a forward-mode tangent", hint=_HINT)


def wants_gradients(tensors: Sequence[object]) -> bool:
    return any([isinstance(x, Tensor) and x.requires_grad for x in tensors])  # noqa: C419


def cut_off(name: str, run: Callable[[Sequence[Tensor]], Any], inputs: Sequence[Tensor]) -> Any:
    """Runs on detached inputs. `backward` through a result, or a written input, is an error."""
    wanting = [x for x in inputs if x.requires_grad]
    versions, detached = [*map(version_of, inputs)], [x.detach() for x in inputs]
    results = run(detached)
    if not torch.is_grad_enabled():
        return results
    for tensor, version in zip(inputs, versions, strict=True):
        if version_of(tensor) != version and not (tensor.is_leaf and tensor.requires_grad):
            _marked(name, tensor, wanting)
    given = {id(x): tensor for x, tensor in zip(detached, inputs, strict=True)}

    def mark(result: Tensor) -> Tensor:
        return given[id(result)] if id(result) in given else _marked(name, result.data, wanting)

    if isinstance(results, Outputs):
        return Outputs([*map(mark, results)], results.names)
    return pytree.tree_map_only(Tensor, mark, results)


def _marked(name: str, tensor: Tensor, sources: Sequence[Tensor]) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():
        _NoGradient.apply(tensor, name, *sources)  # type: ignore[no-untyped-call]
    return tensor


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, name: str, *sources: Tensor) -> Tensor:
        context.mark_dirty(tensor)
        context.graph = name
        return tensor

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> Any:
        raise Error(f"no gradient passes through the graph {context.graph!r}", hint=_HINT)
