"""A model as transformers' `generate` sees it: no weights, no cache, and our forward pass."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from transroad.generation.decoding import Decoding
from transroad.generation.inputs import check_tokens
from transroad.generation.loop import append_tokens
from transroad.support.errors import Error

MODEL_INPUTS = {"input_ids", "attention_mask", "position_ids"}
ENCODER_DECODER_INPUTS = {
    "attention_mask",
    "encoder_outputs",
    "decoder_input_ids",
    "decoder_attention_mask",
}
_COMMON_CODE = "torch.", "transformers.generation.", "transformers.modeling_utils"
HARMLESS = {"use_cache", "return_dict", "logits_to_keep", "tokenizer"}
UNSUPPORTED = (
    "assistant_early_exit",
    "assistant_model",
    "constraints",
    "custom_generate",
    "dola_layers",
    "force_words_ids",
    "negative_prompt_ids",
    "no_speech_threshold",
    "output_attentions",
    "output_hidden_states",
    "prompt_lookup_num_tokens",
    "return_token_timestamps",
    "synced_gpus",
)
"""These need more of the model than the last logits, or code from elsewhere."""
ONLY_VALUES: Mapping[str, tuple[Any, ...]] = {
    "cache_implementation": ("dynamic", "static", "hybrid", "sliding_window"),
    "guidance_scale": (1,),
    "num_beam_groups": (1,),
    "penalty_alpha": (0,),
}


def check_settings(settings: Mapping[str, Any]) -> None:
    _refuse(name for name in UNSUPPORTED if _is_given(settings.get(name)))
    for name, values in ONLY_VALUES.items():
        if settings.get(name) not in (None, *values):
            _refuse([f"{name}={settings[name]!r}"])


def _is_given(value: object) -> bool:
    return value is not None and value is not False


def _refuse(names: Iterable[str]) -> None:
    if listed := ", ".join(sorted(names)):
        hint = "check the spelling, leave it out, or use the model's own generate()"
        raise Error(f"a generator does not support {listed}", hint=hint)


def is_plain(model: Any) -> bool:
    """Whether it has no encoder, and leaves all of generating to transformers' common code."""
    common = (name for name in vars(GenerationMixin) if not name.startswith("__"))
    own = {name for kind in type(model).__mro__ if _is_model_code(kind) for name in vars(kind)}
    return not model.config.is_encoder_decoder and own.isdisjoint(common)


def _is_model_code(kind: type) -> bool:
    return kind is not GenerationMixin and not kind.__module__.startswith(_COMMON_CODE)


def front_class(model: Any) -> type[Any]:
    """The model keeps any `generate` of its own, as Whisper does."""
    kind, front = type(model), PlainFront if is_plain(model) else Front
    return type(kind.__name__, (front, kind), {"__module__": kind.__module__})


class Front:
    """Comes before a model's class. Each call of `generate` has an instance of its own."""

    config: Any
    main_input_name: str
    decoding: Decoding
    place: torch.device

    @property
    def device(self) -> torch.device:
        return self.place

    def generate(self, **settings: Any) -> Any:
        check_settings(settings)
        return super().generate(**settings)  # type: ignore[misc]

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> tuple[GenerationConfig, Any]:
        config, inputs = super()._prepare_generation_config(*args, **kwargs)  # type: ignore[misc]
        check_settings(vars(config))
        # So each step is given the whole sequences.
        config.use_cache, config.cache_implementation, config.prefill_chunk_size = False, None, None
        return config, inputs

    def _validate_model_kwargs(self, inputs: Mapping[str, Any]) -> None:
        known = ENCODER_DECODER_INPUTS if self.config.is_encoder_decoder else MODEL_INPUTS
        unknown = inputs.keys() - known - HARMLESS - {self.main_input_name}
        _refuse(name for name in unknown if _is_given(inputs[name]))

    def get_encoder(self) -> "_Encoder":
        return _Encoder(self)

    def __call__(self, **inputs: Any) -> CausalLMOutput:
        self._validate_model_kwargs(inputs)
        prefix = ""
        if self.config.is_encoder_decoder:
            prefix, encoded = "decoder_", inputs.get("encoder_outputs") or _Encoder(self)(**inputs)
            self.decoding.attend_to(encoded[0], inputs.get("attention_mask"))
        ids, mask = inputs[f"{prefix}input_ids"], inputs.get(f"{prefix}attention_mask")
        if prefix:
            check_tokens("decoder_input_ids", ids, mask)
        logits: Any = self.decoding.logits(ids, mask, inputs.get("position_ids"))
        return CausalLMOutput(logits=logits)


class PlainFront(Front):
    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **inputs: Any,
    ) -> Any:
        """transformers' own loop would add a tenth to a small model's time for a token."""
        config = generation_config
        kept: Any = {x: () for x in ("logits", "scores") if getattr(config, f"output_{x}")}
        kept = kept if config.return_dict_in_generate else {}

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            scores: Tensor = logits_processor(ids, logits)
            for name in kept:
                kept[name] += (scores if name == "scores" else logits,)
            return scores.softmax(1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(1)

        def has_ended(ids: Tensor) -> Any:
            return stopping_criteria(ids, kept.get("scores"))

        has_end = any(hasattr(x, "eos_token_id") for x in stopping_criteria)
        pad = config._pad_token_tensor if has_end else None
        logits = self(input_ids=input_ids, **inputs).logits
        show = None if streamer is None else streamer.put
        steps = choose, has_ended, pad, config.max_length, show
        ids: Any = append_tokens(self.decoding, input_ids, logits, *steps)  # type: ignore[arg-type]
        if streamer is not None:
            streamer.end()
        return GenerateDecoderOnlyOutput(ids, **kept) if config.return_dict_in_generate else ids


class _Encoder:
    def __init__(self, model: Front):
        self._model = model

    def forward(self, attention_mask: Tensor | None = None, **kwargs: Any) -> BaseModelOutput:
        source = kwargs[self._model.main_input_name]
        states: Any = self._model.decoding.encode(source, attention_mask)
        return BaseModelOutput(last_hidden_state=states)

    __call__ = forward
