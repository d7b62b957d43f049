"""Makes a generator of a model."""

import weakref
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from transroad.engine.loader import Loader
from transroad.frontends.torch.generation.adapters import ActiveAdapters
from transroad.frontends.torch.generation.rope import steady_length
from transroad.frontends.torch.generation.source import GeneratorSource
from transroad.generation.generator import Adapters, Generator
from transroad.runtime.variables.variable import StoredVariable
from transroad.support.errors import Error
from transroad.support.utils.files import PathLike

LIMITS = "max_target_positions", "max_position_embeddings", "max_seq_len"
"""Where configs say how long a sequence may be."""


def check_installed() -> None:
    if not find_spec("transformers"):
        raise Error("this needs transformers", hint="install transroad's extra, `generate`")


def check_generates(model: object, max_length: object) -> None:
    check_installed()
    inner = _inner_model(model)
    if inner is None or not inner.can_generate():
        hint = "load one with AutoModelForCausalLM, AutoModelForSeq2SeqLM or their like"
        raise Error(
            f"a {type(model).__name__} is no model of transformers that generates", hint=hint
        )
    config = inner.config.get_text_config(decoder=True)
    is_causal = inner.config.is_encoder_decoder or getattr(config, "is_causal", True)
    if not is_causal or getattr(config, "use_bidirectional_attention", False) is True:
        message = "the model's attention is not causal, so its keys and values cannot be kept"
        raise Error(message, hint="use its own generate()")
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        raise Error(f"max_length is {max_length!r}", hint="give a number of tokens, or None")


def generator_of(
    model: nn.Module,
    name: str,
    variables: Mapping[str, StoredVariable],
    loader: Loader,
    max_length: int | None,
) -> Generator:
    from transroad.frontends.torch.generation.tracer import StageTracer  # it imports transformers

    inner, place = _inner_model(model), loader.store.place
    config = inner.config.get_text_config(decoder=True)
    own_limit = next(filter(None, (getattr(config, key, None) for key in LIMITS)), None)
    limit = min(filter(None, (max_length, own_limit, steady_length(model))), default=None)
    tracer = StageTracer(model, place, loader.engine.options.strict)
    active = ActiveAdapters(model)
    adapters = Adapters(tracer.gates.names, active(), active)
    source = GeneratorSource([], place, tracer)
    original = weakref.ref(inner)
    tracer.model.generation_config = inner.generation_config
    return Generator(
        name, source, variables, loader, lambda: tracer.model, adapters, limit, original=original
    )


def read_generation_config(model: nn.Module, weights: PathLike) -> None:
    """As `from_pretrained` would, unless the user has changed the model's."""
    from transformers import GenerationConfig

    inner, folder = _inner_model(model), Path(weights)
    is_untouched = inner.generation_config == GenerationConfig.from_model_config(inner.config)
    if is_untouched and (folder / "generation_config.json").is_file():
        try:
            inner.generation_config = GenerationConfig.from_pretrained(folder)
        except (OSError, ValueError) as error:
            hint = "mend it, or set the model's generation_config"
            raise Error(f"cannot read the generation config: {error}", hint=hint) from None


def _inner_model(model: object) -> Any:
    """The model itself, or the one inside peft's wrapper."""
    from transformers import PreTrainedModel

    is_wrapped = isinstance(model, nn.Module) and hasattr(model, "get_base_model")
    inner = model.get_base_model() if is_wrapped else model  # type: ignore[attr-defined]
    return inner if isinstance(inner, PreTrainedModel) else None
