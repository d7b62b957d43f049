"""More architectures, at the widths of published models and on odd sizes.

They have random weights, and the deep ones keep four layers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.models import Model
from benchmarks.workloads import Inputs, Workload

LAYERS = {"num_hidden_layers": 4}
BASE = LAYERS | {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
DECODER = LAYERS | {"use_cache": False}


def text(batch: int) -> Inputs:
    mask = (torch.arange(77) < 77 - 13 * (torch.arange(batch) % 3)[:, None]).long()
    return {"input_ids": torch.randint(1000, 29000, mask.shape), "attention_mask": mask}


def text_and_answer(batch: int) -> Inputs:
    return text(batch) | {"decoder_input_ids": torch.randint(1000, 29000, (batch, 19))}


def numbers(name: str, *shape: int) -> Callable[[int], Inputs]:
    return lambda batch: {name: torch.randn(batch, *shape)}


def workload(kind: str, inputs: Callable[[int], Inputs], batch: int, **config: Any) -> Workload:
    return Workload(Model(None, getattr(transformers, kind), config), inputs, batch, 16 * batch)


image = partial(numbers, "pixel_values", 3)

ARCHITECTURES = {
    "albert": workload("AlbertModel", text, 3, **BASE),
    "distilbert": workload("DistilBertModel", text, 3, n_layers=4),
    "electra": workload("ElectraModel", text, 3, **LAYERS),
    "deberta": workload(
        "DebertaV2Model",
        text,
        3,
        **BASE,
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=256,
    ),
    "bloom": workload("BloomForCausalLM", text, 1, **DECODER, hidden_size=1024, n_head=16),
    "gpt-neox": workload("GPTNeoXForCausalLM", text, 1, **DECODER | BASE),
    "qwen3": workload(
        "Qwen3ForCausalLM",
        text,
        1,
        **DECODER,
        hidden_size=1024,
        intermediate_size=3072,
        num_attention_heads=16,
        num_key_value_heads=8,
    ),
    "phi3": workload("Phi3ForCausalLM", text, 1, **DECODER | {"num_hidden_layers": 1}),
    "t5": workload("T5ForConditionalGeneration", text_and_answer, 3, use_cache=False),
    "marian": workload(
        "MarianModel", text_and_answer, 3, encoder_layers=2, decoder_layers=2, use_cache=False
    ),
    "hubert": workload("HubertModel", numbers("input_values", 23001), 1, **LAYERS),
    "ast": workload("ASTModel", numbers("input_values", 301, 128), 1, **LAYERS, max_length=301),
    "convnext": workload("ConvNextModel", image(201, 235), 1),
    "poolformer": workload("PoolFormerModel", image(201, 235), 1),
    "regnet": workload(
        "RegNetModel",
        image(201, 235),
        1,
        hidden_sizes=[48, 104, 208, 440],
        depths=[1, 3, 6, 6],
        groups_width=8,
    ),
    "efficientnet": workload(
        "EfficientNetModel",
        image(224, 224),
        1,
        width_coefficient=1.0,
        depth_coefficient=1.0,
        hidden_dim=1280,
        initializer_range=0.45,
    ),
    "mobilenet-v1": workload("MobileNetV1Model", image(201, 235), 1, initializer_range=0.12),
    "bit": workload("BitModel", image(201, 235), 1),
    "swin": workload("SwinModel", image(224, 224), 1),
    "mpnet": workload("MPNetModel", text, 3, **LAYERS),
    "textnet": workload("TextNetModel", image(201, 235), 1),
    "mobilevit-v2": workload("MobileViTV2Model", image(256, 256), 1, initializer_range=0.1),
    "hgnet": workload("HGNetV2Backbone", image(224, 224), 1, initializer_range=0.08),
    "beit": workload("BeitModel", image(224, 224), 1, **LAYERS),
    "roformer": workload("RoFormerModel", text, 3, **DECODER),
    "dinov2": workload("Dinov2Model", image(210, 238), 1, **LAYERS),
    "siglip": workload("SiglipVisionModel", image(208, 208), 1, **LAYERS, image_size=208),
}
