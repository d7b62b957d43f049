"""The model's forward pass during one call of `generate`.

It is asked for whole sequences, and computes only what its cache does not hold.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from transroad.frontends.source import Trace
from transroad.frontends.torch.generation.source import DECODE, ENCODE, PROJECT, Sizes
from transroad.generation.cache import Form, KVCache, capacity_for
from transroad.runtime.execution.faults import LateReader
from transroad.runtime.tensors.forms import TORCH_DTYPES
from transroad.support.errors import InputError
from transroad.support.index import evaluate

CHUNK = 512
"""A prompt is computed so many tokens at a time, which bounds the working memory."""
FIELDS = 5
TOKEN, IS_SEEN, POSITION, ADAPTERS, SOURCE = range(FIELDS)
"""What tells one slot of the cache from another. `SOURCE` numbers the encoder's inputs."""


class SequenceTooLong(InputError):
    def __init__(self, sequences: Tensor, limit: int):
        super().__init__(
            f"a sequence needs more than {sequences.shape[1]} tokens, and the generator holds "
            f"{limit} at most",
            hint="shorten the prompt or lower max_new_tokens; this error's `sequences` has the "
            "tokens so far",
        )
        self.sequences = sequences


class DecoderInputs:
    """What a trace of `DECODE` takes."""

    def __init__(self, trace: Trace):
        specs = dict(zip(trace.convention.inputs, trace.input_specs, strict=True))
        self.names = [*specs]
        self.slots = [name for name in specs if name.startswith(("keys", "values"))]
        self.forms: list[Form] = [
            (TORCH_DTYPES[x.dtype], evaluate(x.shape[1], {}), evaluate(x.shape[3], {}))
            for x in map(specs.__getitem__, self.slots)
        ]
        self.is_static = "start" in specs


class Decoding:
    def __init__(
        self,
        find: Callable[[str, Sizes], Trace],
        run: Callable[[Trace, Sequence[Tensor]], Sequence[Tensor]],
        cache: KVCache,
        adapters: Tensor,
        limit: int | None,
        faults: LateReader | None = None,
    ):
        """`adapters` has the bits for all rows, or for each prompt.

        With `faults`, the device only queues its work, and a token waits for it once.
        """
        self._find, self._run = find, run
        self._cache = cache
        self._adapters = adapters
        self._limit = limit
        self._inputs_of = functools.cache(DecoderInputs)
        self._encoded: dict[str, Tensor] = {}
        self._encoded_sizes: dict[str, int] = {}
        self._states: Tensor | None = None
        self._sources = adapters.new_zeros(1)
        self._faults = faults
        self._unchecked: Tensor | None = None
        """The rows of the latest call, until the host has found that it had no fault."""

    def encode(self, source: Tensor, mask: Tensor | None) -> Tensor:
        mask = self._mask(mask, source.shape[:2])
        sizes = {"batch": len(source), "mask": mask.shape[1]}
        sizes |= {f"source{axis}": source.shape[axis] for axis in range(1, source.ndim)}
        inputs = {"source": source, "encoder_mask": mask}
        return self._stage(ENCODE, sizes, inputs)[ENCODE]

    def attend_to(self, states: Tensor, mask: Tensor | None) -> None:
        if states is self._states:
            return
        mask, (batch, memory, width) = self._mask(mask, states.shape[:2]), states.shape
        self._cache.rows = None
        self._encoded_sizes = {"memory": memory, "width": width, "mask": mask.shape[1]}
        sizes = self._encoded_sizes | {"batch": batch}
        self._encoded = self._stage(PROJECT, sizes, {"states": states}) | {"encoder_mask": mask}
        # Beams have the same input, and so may take each other's slots.
        differs = (states != states.roll(1, 0)).flatten(1).any(1) | (mask != mask.roll(1, 0)).any(1)
        self._sources, self._states = differs.cumsum(0), states

    def _stage(self, stage: str, sizes: Sizes, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Gives the inputs too, as the trace takes them."""
        trace, place = self._find(stage, sizes), self._adapters.device
        inputs = inputs | {"adapters": self._for_rows(self._adapters, sizes["batch"])}
        specs = zip(trace.convention.inputs, trace.input_specs, strict=True)
        inputs = {name: inputs[name].to(place, TORCH_DTYPES[x.dtype]) for name, x in specs}
        results = self._run(trace, [*inputs.values()])
        return inputs | dict(zip(trace.convention.outputs, results, strict=True))

    def logits(self, ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
        """Those that follow the last token of each row."""
        batch, length = ids.shape
        rows = self._adapters.new_empty(batch, length, FIELDS)
        rows[..., TOKEN] = ids
        rows[..., IS_SEEN] = 1 if mask is None else mask
        rows[..., POSITION] = (
            torch.arange(length, device=rows.device) if positions is None else positions
        )
        rows[..., ADAPTERS] = self._for_rows(self._adapters, batch)[:, None]
        rows[..., SOURCE] = self._sources[:, None]
        index, start = self._cache.match(rows)
        if batch > 1 and length - start > 2 and not self._encoded:
            prompts = rows[:, :-1].unique(dim=0)
            if len(prompts) < batch:  # several samples or beams share their prompt
                self._extend(prompts, *self._cache.match(prompts))
                index, start = self._cache.match(rows)
        return self._extend(rows, index, start)

    def logits_after(self, tokens: Tensor) -> Tensor:
        """As `logits`, with one more token for each of the last call's rows. `ask` must follow."""
        rows = self._latest_rows()
        last = rows[:, -1].clone()
        last[:, TOKEN], last[:, IS_SEEN] = tokens, 1
        last[:, POSITION] += 1
        return self._extend(torch.cat([rows, last[:, None]], 1), None, rows.shape[1], self._faults)

    def ask(self, is_over: Tensor) -> Callable[[], bool]:
        """A function that waits for the flag, and raises the fault of the latest call, if any.

        `logits_after` may come in between. If the flag is set, that call is forgotten.
        """
        if self._faults is None:
            return is_over.__bool__
        rows, wait = self._latest_rows(), self._faults.ask(is_over)

        def answer() -> bool:
            if (value := wait()) or self._unchecked is rows:
                self._cache.rows, self._unchecked = rows, None
            return value

        return answer

    def may_run_ahead(self) -> bool:
        """Whether a next call would only be queued, with the build and the cache of the latest."""
        if self._unchecked is None:
            return False
        length = self._unchecked.shape[1]
        return length + 1 < capacity_for(length, self._limit)

    def _latest_rows(self) -> Tensor:
        rows = self._cache.rows if self._unchecked is None else self._unchecked
        assert rows is not None
        return rows

    def _extend(
        self, rows: Tensor, index: Tensor | None, start: int, late: LateReader | None = None
    ) -> Tensor:
        cache, (batch, length, _) = self._cache, rows.shape
        if self._limit is not None and length >= self._limit:
            raise SequenceTooLong(rows[..., TOKEN].clone(), self._limit)
        capacity = capacity_for(length, self._limit)
        for past in range(start, length, CHUNK):
            end = min(past + CHUNK, length)
            sizes = {"batch": batch, "tokens": end - past, "past": past, "capacity": capacity}
            trace = self._find(DECODE, sizes | self._encoded_sizes)
            takes = self._inputs_of(trace)
            if past == start:
                cache.arrange(index, start, takes.forms, rows, capacity)
            mask = rows.new_zeros(batch, capacity if takes.is_static else end)
            mask[:, :end] = rows[:, :end, IS_SEEN]
            # Unlike `contiguous`, a copy gives axes of size 1 the strides that a build expects.
            new = rows.new_empty(FIELDS, batch, end - past)
            new.copy_(rows[:, past:end].permute(2, 0, 1))
            inputs = self._encoded | dict(zip(takes.slots, cache.slots, strict=True))
            inputs |= {"input_ids": new[TOKEN], "position_ids": new[POSITION]}
            inputs |= {"attention_mask": mask, "start": rows.new_full((), past)}
            if "adapters" in takes.names:
                inputs["adapters"] = rows.new_empty(batch).copy_(new[ADAPTERS, :, 0])
            tensors = [inputs[name] for name in takes.names]
            with late.taking(tensors[0]) if late else nullcontext():
                (logits,) = self._run(trace, tensors)
        cache.rows, self._unchecked = (None, rows) if late else (rows, None)
        return logits

    def _mask(self, mask: Tensor | None, shape: Sequence[int]) -> Tensor:
        like = self._adapters
        return like.new_ones(shape) if mask is None else mask.to(like).contiguous()

    @staticmethod
    def _for_rows(adapters: Tensor, batch: int) -> Tensor:
        if batch % len(adapters):
            message = f"adapter_names has {len(adapters)} names, for {batch} rows"
            raise InputError(message, hint="give one for each prompt")
        return adapters.repeat_interleave(batch // len(adapters))
