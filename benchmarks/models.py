"""The models that are measured, with their pretrained weights or with random ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import huggingface_hub
import torch
import transformers

HUB_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Model:
    name: str | None
    """On the Hugging Face hub. Without one, the weights are random."""
    architecture: type[transformers.PreTrainedModel]
    config: Mapping[str, Any]
    """Where the published config differs from the architecture's default one."""

    def load(self, random_weights: bool = False) -> torch.nn.Module:
        """The model in eval mode. A failed download is announced and gives random weights."""
        if self.name and not random_weights:
            try:
                return self._pretrained().float()
            except Exception as error:  # Each release of the hub's client raises its own types.
                print(f"Cannot download {self.name} ({type(error).__name__}): using random weights")
        torch.manual_seed(0)
        return self.architecture(self.architecture.config_class(**self.config)).eval()

    def _pretrained(self) -> torch.nn.Module:
        transformers.logging.disable_progress_bar()
        try:
            return self.architecture.from_pretrained(self.name, local_files_only=True)
        except OSError:
            # `from_pretrained` keeps retrying an unreachable hub, where this asks only once.
            url = huggingface_hub.hf_hub_url(self.name, "config.json")
            huggingface_hub.get_hf_file_metadata(url, timeout=HUB_TIMEOUT_SECONDS)
            return self.architecture.from_pretrained(self.name)


MINILM = Model(
    "sentence-transformers/all-MiniLM-L6-v2",
    transformers.BertModel,
    {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
)
RESNET = Model(
    "microsoft/resnet-50", transformers.ResNetForImageClassification, {"num_labels": 1000}
)
MOBILENET = Model(None, transformers.MobileNetV2Model, {"initializer_range": 0.15})
VIT = Model(
    "google/vit-base-patch16-224", transformers.ViTForImageClassification, {"num_labels": 1000}
)
GPT2 = Model("distilbert/distilgpt2", transformers.GPT2LMHeadModel, {"n_layer": 6})
SMOLLM = Model(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    transformers.LlamaForCausalLM,
    {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
)
