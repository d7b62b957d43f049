"""The loop that appends tokens. It does the least between two passes, and needs no transformers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from transroad.generation.decoding import Decoding

_GREEDY_SETTINGS = {"inputs", "attention_mask", "max_new_tokens", "eos_token_id", "pad_token_id"}
_WITHOUT_EFFECT = {"bos_token_id", "use_cache", "transformers_version"}
_OFF_BY_DEFAULT = {"do_sample", "output_attentions", "output_hidden_states"}


def append_tokens(
    decoding: Decoding,
    ids: Tensor,
    logits: Tensor,
    choose: Callable[[Tensor, Tensor], Tensor],
    has_ended: Callable[[Tensor], Tensor],
    pad: Tensor | None,
    length: int,
    show: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """`logits` follow `ids`. A row that has ended goes on with `pad`, until all have.

    That is at `length` tokens at the latest. Before, a GPU mostly gets the next pass while it
    still works on this one, which hides Python's time.

    `show` gets each row's new token, once that is known to come from a call with no fault.
    """
    ended = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    while True:
        tokens = choose(ids, logits[:, -1].float())
        tokens = tokens if pad is None else pad.where(ended, tokens)
        ids = torch.cat([ids, tokens[:, None]], 1)
        ended |= has_ended(ids)
        answer, ahead = decoding.ask(ended.all()), None
        if not show and ids.shape[1] < length and decoding.may_run_ahead():
            with suppress(Exception):  # it counts only if that pass is needed, and then comes again
                ahead = decoding.logits_after(tokens)
        is_over = answer()
        if show:
            show(tokens.cpu())
        if is_over:
            return ids
        logits = decoding.logits_after(tokens) if ahead is None else ahead


def is_greedy(settings: Mapping[str, Any]) -> bool:
    """Whether they ask for a greedy search and no more, and leave transformers nothing to guess."""
    given = {name: x for name, x in settings.items() if x is not None}
    others = given.keys() - _GREEDY_SETTINGS - _WITHOUT_EFFECT
    if not all(name in _OFF_BY_DEFAULT and given[name] is False for name in others):
        return False
    ids, count, pad = map(given.get, ("inputs", "max_new_tokens", "pad_token_id"))
    if ids is None or type(count) is not int or count < 1:
        return False
    return "attention_mask" in given or pad is None or not (ids == pad).any()


def greedy(decoding: Decoding, settings: Mapping[str, Any]) -> Tensor:
    """What transformers gives for settings that `is_greedy`."""
    given = {name: x for name, x in settings.items() if x is not None}
    ids, mask, count = given["inputs"], given.get("attention_mask"), given["max_new_tokens"]
    ends = torch.as_tensor(given.get("eos_token_id", ()), device=ids.device).long().flatten()
    pad = (
        torch.as_tensor(given.get("pad_token_id", ends[0]), device=ids.device)
        if len(ends)
        else None
    )
    positions = None if mask is None else (mask.long().cumsum(1) - 1).masked_fill(mask == 0, 0)
    length = ids.shape[1] + count

    def has_ended(ids: Tensor) -> Tensor:
        return torch.isin(ids[:, -1], ends).bitwise_or(ids.shape[1] >= length)

    logits = decoding.logits(ids, mask, positions)
    return append_tokens(decoding, ids, logits, lambda _, x: x.argmax(1), has_ended, pad, length)
