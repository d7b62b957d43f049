"""Finds the gradients of `nn.Embedding(sparse=True)` as rows, which PyTorch cannot trace."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Lookup:
    ids: Tensor
    found: Tensor
    """A leaf, whose gradient has a row for each id."""
    padding: int | None


class SparseLookups(TorchFunctionMode):
    """While it is active, what is looked up in these tables is cut off from them."""

    def __init__(self, tables: Mapping[str, Tensor]):
        super().__init__()
        self._names = {id(table): name for name, table in tables.items()}
        self.lookups: dict[str, list[Lookup]] = defaultdict(list)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (functional.embedding, functional.embedding_bag):
            return func(*args, **kwargs or {})
        call = inspect.signature(func).bind(*args, **kwargs or {}).arguments
        is_sparse = call.get("sparse")
        call["sparse"] = False
        table = call["weight"]
        name = self._names.get(id(table))
        if not (is_sparse and name and func is functional.embedding and torch.is_grad_enabled()):
            return func(**call)
        with torch.no_grad():
            found = func(**call)
        padding = call.get("padding_idx")
        padding = None if padding is None else padding % len(table)
        self.lookups[name].append(Lookup(call["input"], found.requires_grad_(), padding))
        return found.clone()  # the model may write to it


def as_rows(lookups: Sequence[Lookup], gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """The values and their ids, or nothing if no lookup has a gradient."""
    values = []
    ids = []
    for lookup, gradient in zip(lookups, gradients, strict=True):
        if gradient is not None:
            ids.append(lookup.ids.reshape(-1).long())
            values.append(gradient.reshape(-1, gradient.shape[-1]))
            if lookup.padding is not None:
                values[-1] = values[-1].masked_fill((ids[-1] == lookup.padding)[:, None], 0)
    return [torch.cat(values), torch.cat(ids)] if ids else []
