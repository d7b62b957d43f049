"""The cache that a model sees while it is traced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedConfig
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from transroad.support.errors import Error

Pair = tuple[Tensor, Tensor]
"""Keys and values, each as batch, heads, positions and width."""


def layer_count(config: PreTrainedConfig) -> int:
    layers = DynamicCache(config=config.get_text_config(decoder=True)).layers
    for layer in layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            message = (
                f"the model's cache has a {type(layer).__name__}, and not just keys and values"
            )
            raise Error(message, hint="use its own generate(), after model.compile(...)")
    return len(layers)


class TracedLayer(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """Writes from `start` on, and shows the first `length` slots.

    It keeps all that a sliding window has passed, which the model's mask then hides.
    """

    is_sliding = False

    def __init__(self, slots: Pair | None, start: Any, length: Any):
        """With no `slots`, it only notes what it is given."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values = slots or (None, None)
        self.is_initialized = True
        self.is_compileable = isinstance(start, Tensor)
        self._start = start
        self._length = length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Pair:
        if self.keys is None or self.values is None:
            self.keys, self.values = key_states, value_states
            return key_states, value_states
        positions = torch.arange(key_states.shape[2], device=key_states.device) + self._start
        self.keys.index_copy_(2, positions, key_states)
        self.values.index_copy_(2, positions, value_states)
        return self.keys.narrow(2, 0, self._length), self.values.narrow(2, 0, self._length)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        pass

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length, 0

    def get_seq_length(self) -> Any:
        return self._start

    def get_max_length(self) -> Any:
        return self._length if self.is_compileable else -1


def traced_cache(slots: Sequence[Pair | None], start: Any, length: Any) -> Cache:
    return Cache(layers=[TracedLayer(pair, start, length) for pair in slots])


def contents(cache: Cache) -> list[Pair]:
    pairs: list[Any] = [(layer.keys, layer.values) for layer in cache.layers]  # type: ignore[union-attr]
    if not pairs or any(keys is None or keys.ndim != 4 for keys, _ in pairs):
        message = "the model does not keep each layer's keys and values in its cache"
        raise Error(message, hint="use its own generate(), after model.compile(...)")
    return pairs
