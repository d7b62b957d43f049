"""What a file holds of a generator beside its traces, and the model that is made from that."""

import json
from typing import Any

import torch

from transroad.generation.generator import Generator
from transroad.generation.opening import check_installed
from transroad.saving.manifest import SavedGenerator
from transroad.support.errors import Error

_PLAIN_CODE = {"attn_implementation": "eager", "experts_implementation": "eager"}
"""Other values name code to download."""


def saved_generator(generator: Generator) -> SavedGenerator:
    model, adapters = generator.model, generator.adapters
    import transformers

    from transroad.generation.front import is_plain

    kind = type(model)
    if getattr(transformers, kind.__name__, None) is not kind:
        message = f"cannot save the generator {generator.name!r}: a file cannot name its class"
        raise Error(message, hint=f"{kind.__name__} is not transformers'; save the state_dict()")
    configs = model.config, model.generation_config
    config, settings = (_public(json.loads(x.to_json_string(use_diff=False))) for x in configs)
    names = adapters.switchable, adapters.first, adapters.active()
    return SavedGenerator(
        kind.__name__, config, settings, is_plain(model), generator.max_length, *names
    )


def _public(config: Any) -> Any:
    """Private keys have folders, and name code."""
    if not isinstance(config, dict):
        return config
    names_code = "auto_map", "custom_pipelines", "quantization_config", *_PLAIN_CODE
    kept = (key for key in config if not key.startswith("_") and key not in names_code)
    return {key: _public(config[key]) for key in kept}


def model_of(saved: SavedGenerator) -> Any:
    """It has no weights."""
    check_installed()
    import transformers

    kind = getattr(transformers, saved.model, None)
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        message = f"transformers {transformers.__version__} has no model {saved.model!r}"
        raise Error(message, hint="install the release that the file was saved with")
    config_class: Any = kind.config_class
    try:
        config = config_class.from_dict(_public(dict(saved.config)) | _PLAIN_CODE)
        with torch.device("meta"):
            model = kind(config)
        model.generation_config = transformers.GenerationConfig.from_dict(
            _public(saved.generation_config)
        )
    except Exception as error:  # a config may be refused in any way
        hint = "install the release of transformers that the file was saved with"
        raise Error(f"cannot make the saved {saved.model}: {error}", hint=hint) from error
    return model
