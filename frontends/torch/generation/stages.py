"""What each stage of generation takes, and how it calls the model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from transroad.frontends.torch.generation.cache import Pair, contents, layer_count, traced_cache
from transroad.frontends.torch.generation.source import DECODE, ENCODE, PROJECT

Tensors = dict[str, Tensor]
Empty = Callable[..., Tensor]
"""Makes a tensor from a dtype and sizes."""


class Stages:
    def __init__(self, model: PreTrainedModel):
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self.layers = layer_count(model.config)
        self.has_encoder = model.config.is_encoder_decoder
        self.is_static = getattr(model, "_can_compile_fullgraph", False)
        """Whether transformers vouches that the model is right on a cache with unused slots."""
        self.probed: Tensors = {}
        """What `probe` has given."""
        self.functions: dict[str, Callable[..., Tensors]] = {
            ENCODE: self._encode,
            PROJECT: self._project,
            DECODE: self._decode,
        }

    def inputs(self, stage: str, sizes: Mapping[str, Any], empty: Empty) -> Tensors:
        batch = sizes["batch"]
        if stage == ENCODE:
            return self._encoder_inputs(sizes, empty)
        inputs = {}
        if self.has_encoder:
            inputs["states"] = empty(self._model.dtype, batch, sizes["memory"], sizes["width"])
        if stage == PROJECT:
            return inputs
        if self.has_encoder:
            inputs["encoder_mask"] = empty(torch.int64, batch, sizes["mask"])
        inputs["input_ids"] = empty(torch.int64, batch, sizes["tokens"])
        if "position_ids" in self._parameters and not self.has_encoder:
            inputs["position_ids"] = empty(torch.int64, batch, sizes["tokens"])
        if self.is_static:
            inputs["start"] = empty(torch.int64)
        length = sizes["capacity"] if self.is_static else sizes["past"] + sizes["tokens"]
        inputs["attention_mask"] = empty(torch.int64, batch, length)
        for name, x in self.probed.items():
            slots = sizes["memory" if name.startswith("cross") else "capacity"]
            inputs[name] = empty(x.dtype, batch, x.shape[1], slots, x.shape[3])
        return inputs

    def _encoder_inputs(self, sizes: Mapping[str, Any], empty: Empty) -> Tensors:
        model, batch = self._model, sizes["batch"]
        axes = [size for name, size in sizes.items() if name.startswith("source")]
        dtype = torch.int64 if model.main_input_name == "input_ids" else model.dtype
        return {
            "source": empty(dtype, batch, *axes),
            "encoder_mask": empty(torch.int64, batch, sizes["mask"]),
        }

    def _encode(self, source: Tensor, encoder_mask: Tensor) -> Tensors:
        inputs = {self._model.main_input_name: source, "attention_mask": encoder_mask}
        return {"states": self._model.get_encoder()(**inputs, return_dict=True).last_hidden_state}

    def _project(self, states: Tensor) -> Tensors:
        """The rest of the decoder is dead code."""
        return {name: x for name, x in self.probe(states).items() if name.startswith("cross")}

    def probe(self, like: Tensor) -> Tensors:
        """What the model puts into an empty cache. With an encoder, `like` is its result."""
        ids = like.new_zeros((like.shape[0], 1), dtype=torch.int64)
        own, cross = (traced_cache([None] * self.layers, 0, 1) for _ in range(2))
        if not self.has_encoder:
            self._call(own, input_ids=ids, attention_mask=torch.ones_like(ids))
            return _named(contents(own))
        encoded = BaseModelOutput(last_hidden_state=like)
        self._call(EncoderDecoderCache(own, cross), encoder_outputs=encoded, decoder_input_ids=ids)
        return _named(contents(own)) | _named(contents(cross), "cross_")

    def extent(self, inputs: Tensors) -> tuple[Any, Any]:
        """The first slot that `DECODE` writes, and the number that it reads."""
        length = inputs["attention_mask"].shape[1]
        return inputs["start"] if self.is_static else length - inputs["input_ids"].shape[1], length

    def _decode(self, **inputs: Tensor) -> Tensors:
        input_ids, attention_mask = inputs["input_ids"], inputs["attention_mask"]
        cache = traced_cache(self._pairs(inputs), *self.extent(inputs))
        if self.has_encoder:
            states: Any = inputs["states"]
            cross = traced_cache(self._pairs(inputs, "cross_"), states.shape[1], states.shape[1])
            logits = self._call(
                EncoderDecoderCache(cache, cross),
                encoder_outputs=BaseModelOutput(last_hidden_state=states),
                attention_mask=inputs["encoder_mask"],
                decoder_input_ids=input_ids,
                decoder_attention_mask=attention_mask,
            )
        else:
            positions = {x: inputs[x] for x in inputs.keys() & {"position_ids"}}
            logits = self._call(
                cache, input_ids=input_ids, attention_mask=attention_mask, **positions
            )
        return {"logits": logits[:, -1:]}

    def _call(self, cache: Any, **inputs: Any) -> Tensor:
        inputs["cache" if "cache" in self._parameters else "past_key_values"] = cache
        if "logits_to_keep" in self._parameters:
            inputs["logits_to_keep"] = 1
        logits: Tensor = self._model(**inputs, use_cache=True, return_dict=True).logits
        return logits

    def _pairs(self, tensors: Tensors, prefix: str = "") -> list[Pair]:
        numbers = range(self.layers)
        return [(tensors[f"{prefix}keys{n}"], tensors[f"{prefix}values{n}"]) for n in numbers]


def _named(pairs: Sequence[Pair], prefix: str = "") -> Tensors:
    return {
        f"{prefix}{part}{number}": tensor
        for number, pair in enumerate(pairs)
        for part, tensor in zip(("keys", "values"), pair, strict=True)
    }
