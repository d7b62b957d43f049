"""A model as transformers' `generate` sees it: no weights, no cache, and our forward pass."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from transroad.generation.decoding import Decoding
from transroad.support.errors import Error, InputError

MODEL_INPUTS = {"input_ids", "attention_mask", "position_ids"}
ENCODER_DECODER_INPUTS = {
    "attention_mask",
    "encoder_outputs",
    "decoder_input_ids",
    "decoder_attention_mask",
}
HARMLESS = {"use_cache", "return_dict", "logits_to_keep"}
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
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "return_token_timestamps",
    "synced_gpus",
)
"""These need more of the model than the last logits, or code from elsewhere."""
ONLY_VALUES: Mapping[str, tuple[Any, ...]] = {
    "cache_implementation": ("dynamic", "static", "hybrid", "sliding_window"),
    "guidance_scale": (1,),
    "num_beam_groups": (1,),
}


def checked_call(settings: Mapping[str, Any], main_input: str, place: torch.device) -> Any:
    """The arguments of `generate`, with its tensors on `place`."""
    _check_settings(settings)
    for name in settings.keys() & {"inputs", "attention_mask", main_input}:
        if not isinstance(value := settings[name], Tensor):
            hint = "tokenize with return_tensors='pt', and pass what that gives as **inputs"
            raise InputError(f"generate takes tensors, not a {type(value).__name__}", hint=hint)
    if main_input == "input_ids" and "inputs" in settings:
        _check_tokens(main_input, settings["inputs"], settings.get("attention_mask"))
    return {name: x.to(place) if isinstance(x, Tensor) else x for name, x in settings.items()}


def _check_settings(settings: Mapping[str, Any]) -> None:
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


def front_class(kind: type[Any]) -> type[Any]:
    """`kind` keeps its own `generate`, as Whisper's."""
    return type(kind.__name__, (Front, kind), {"__module__": kind.__module__})


class Front:
    """Comes before a model's class. Each call of `generate` has an instance of its own."""

    config: Any
    main_input_name: str
    decoding: Decoding
    place: torch.device

    @property
    def device(self) -> torch.device:
        return self.place

    def _prepare_generation_config(self, *args: Any, **kwargs: Any) -> tuple[GenerationConfig, Any]:
        config, inputs = super()._prepare_generation_config(*args, **kwargs)  # type: ignore[misc]
        _check_settings(vars(config))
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
            _check_tokens("decoder_input_ids", ids, mask)
        logits: Any = self.decoding.logits(ids, mask, inputs.get("position_ids"))
        return CausalLMOutput(logits=logits)


class _Encoder:
    def __init__(self, model: Front):
        self._model = model

    def forward(self, attention_mask: Tensor | None = None, **kwargs: Any) -> BaseModelOutput:
        source = kwargs[self._model.main_input_name]
        states: Any = self._model.decoding.encode(source, attention_mask)
        return BaseModelOutput(last_hidden_state=states)

    __call__ = forward


def _check_tokens(name: str, ids: Tensor, mask: Tensor | None) -> None:
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        message = f"{name} is {ids.dtype}{list(ids.shape)}, and not a row of tokens for each prompt"
        raise InputError(message, hint="tokenize with return_tensors='pt'")
    if mask is not None and mask.shape != ids.shape:
        message = f"{name} has the shape {list(ids.shape)}, and its mask {list(mask.shape)}"
        raise InputError(message, hint="give both as the tokenizer does")
