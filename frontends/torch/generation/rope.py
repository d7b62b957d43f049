"""Rotary embeddings whose frequencies change once a sequence outgrows the trained length."""

from typing import Any

from torch import nn

from transroad.support.errors import Error


def steady_length(model: nn.Module) -> int | None:
    """Up to which no frequency changes, so that cached keys stay right."""
    lengths = []
    for rotary in _changing(model):
        if not rotary.inv_freq.is_meta and not rotary.inv_freq.equal(rotary.original_inv_freq):
            message = "the model's rotary embedding is still stretched for a long sequence"
            raise Error(message, hint="call the model on a short one first")
        if rotary.rope_type == "longrope":
            lengths.append(rotary.config.rope_parameters["original_max_position_embeddings"])
        else:
            lengths.append(rotary.config.max_position_embeddings)
    return min(lengths, default=None)


def hold_steady(snapshot: nn.Module) -> None:
    for rotary in _changing(snapshot):
        vars(rotary)["rope_type"] = "default"


def _changing(model: nn.Module) -> list[Any]:
    return [x for x in model.modules() if vars(x).get("rope_type") in ("dynamic", "longrope")]
