"""Checks the tensors that `generate` is given."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from transroad.support.errors import InputError


def on_device(settings: Mapping[str, Any], place: torch.device) -> dict[str, Any]:
    for name in settings.keys() & {"inputs", "attention_mask", "input_features"}:
        if not isinstance(value := settings[name], Tensor):
            hint = "tokenize with return_tensors='pt', pass that as **inputs, and name all else"
            raise InputError(f"generate takes tensors, not a {type(value).__name__}", hint=hint)
    return {name: x.to(place) if isinstance(x, Tensor) else x for name, x in settings.items()}


def prompt_count(settings: Mapping[str, Any]) -> int:
    tensors = (x for x in settings.values() if isinstance(x, Tensor) and x.ndim > 1)
    return next(map(len, tensors), 1)


def check_tokens(name: str, ids: Tensor, mask: Tensor | None) -> None:
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        message = f"{name} is {ids.dtype}{list(ids.shape)}, and not a row of tokens for each prompt"
        raise InputError(message, hint="tokenize with return_tensors='pt'")
    if mask is not None and mask.shape != ids.shape:
        message = f"{name} has the shape {list(ids.shape)}, and its mask {list(mask.shape)}"
        raise InputError(message, hint="give both as the tokenizer does")
