"""peft's adapters. One trace computes all of LoRA's, and each row chooses those that count."""

import copy
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from transroad.support.errors import Error

MOST_GATES = 63
"""Each has a bit of an int64."""


def adapter_layers(model: nn.Module) -> list[Any]:
    return [x for x in model.modules() if hasattr(type(x), "adapter_layer_names")]


class ActiveAdapters:
    """Tells which adapters the user's model has switched on."""

    def __init__(self, model: nn.Module):
        layers = adapter_layers(model)
        self._layers = [*map(weakref.ref, layers)]
        self._held = [*map(_merges_and_scales, layers)]
        """peft changes these in place, so they tell of a change after the layers are gone too."""
        self._as_added = copy.deepcopy(self._held)
        self._latest: list[str] = []
        self()

    def __call__(self) -> list[str]:
        layers = [x() for x in self._layers]
        for layer, held, (merged, scales) in zip(layers, self._held, self._as_added, strict=True):
            now_merged, now_scales = held if layer is None else _merges_and_scales(layer)
            if now_merged != merged or any(now_scales.get(x, y) != y for x, y in scales.items()):
                raise Error(
                    "the model's adapters have been merged or rescaled since it was added",
                    hint="undo that, or add the model again under another prefix",
                )
        if alive := [x for x in layers if x is not None]:
            enabled = [x for x in alive if not x.disable_adapters]
            self._latest = sorted({name for x in enabled for name in x.active_adapters})
        return self._latest


def _merges_and_scales(layer: Any) -> tuple[list[str], dict[str, float]]:
    return getattr(layer, "merged_adapters", []), getattr(layer, "scaling", {})


class Gates:
    """Changes the model, which is a snapshot, so that `bits` choose among its adapters."""

    def __init__(self, model: nn.Module):
        _refuse_prompt_learning(model)
        layers = adapter_layers(model)
        names = sorted({name for x in layers for name in getattr(x, "lora_B", ())})
        can_switch = len(names) <= MOST_GATES and all(map(_is_plain_lora, layers))
        self.names: Sequence[str] = names if can_switch else []
        """If there are none, the trace has the adapters that were active."""
        self._bits: Tensor | None = None
        for layer in layers if self.names else ():
            layer.set_adapter(names)
            layer.enable_adapters(True)
            for name, module in layer.lora_B.items():
                module.register_forward_hook(partial(self._gate, names.index(name)))

    @contextmanager
    def set_to(self, bits: Tensor | None) -> Iterator[None]:
        self._bits = bits
        try:
            yield
        finally:
            self._bits = None

    def _gate(self, number: int, module: nn.Module, args: Any, delta: Tensor) -> Tensor:
        if self._bits is None:
            return delta
        is_on = (self._bits & (1 << number)) != 0
        by_row = delta.reshape(is_on.shape[0], -1, delta.shape[-1])
        return torch.where(is_on[:, None, None], by_row, 0).view_as(delta)


def _is_plain_lora(layer: Any) -> bool:
    """Whether it only adds each active adapter's product to its result."""
    modules = getattr(layer, "lora_B", {}).values()
    is_linear = bool(modules) and all(type(x) is nn.Linear for x in modules)
    if not is_linear or type(layer).__name__ != "Linear":
        return False
    return not layer.merged and not layer.lora_variant


def _refuse_prompt_learning(model: nn.Module) -> None:
    """Those act in the wrapper's own `forward` and `generate`."""
    for name, config in getattr(model, "peft_config", {}).items():
        needs_prompt = config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)
        if needs_prompt or config.peft_type in ("POLY", "XLORA"):
            message = f"a generator cannot run the adapter {name!r}, of the kind {config.peft_type}"
            raise Error(message, hint="use LoRA, or the model's own generate()")
