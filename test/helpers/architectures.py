"""Hugging Face architectures, built small and with odd sizes, and inputs for each."""

import torch
import transformers
from torch import randn

LAYERS = {
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_attention_heads": 3,
    "num_hidden_layers": 1,
}
TEXT = LAYERS | {"vocab_size": 101, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 12, "use_cache": False}
PATCHES = LAYERS | {"image_size": 21, "patch_size": 7}
T5 = {"vocab_size": 101, "d_model": 36, "d_kv": 7, "d_ff": 53, "num_layers": 1, "num_heads": 3}
BART = {"vocab_size": 101, "d_model": 36, "pad_token_id": 0, "use_cache": False} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 3), ("ffn_dim", 53))
}
WAVES = LAYERS | {
    "conv_dim": (7, 11),
    "conv_kernel": (5, 3),
    "conv_stride": (3, 2),
    "num_conv_pos_embeddings": 6,
    "num_conv_pos_embedding_groups": 3,
}


def text():
    mask = torch.arange(11) < torch.tensor([[11], [7], [9]])
    return {"input_ids": torch.randint(3, 101, (3, 11)), "attention_mask": mask.long()}


def text_and_answer():
    return text() | {"decoder_input_ids": torch.randint(3, 101, (3, 5))}


def image(height=21, width=21):
    return lambda: {"pixel_values": randn(3, 3, height, width)}


def wave():
    return {"input_values": randn(3, 101)}


ARCHITECTURES = {
    "AlbertModel": (TEXT | {"embedding_size": 13}, text),
    "DistilBertModel": ({"vocab_size": 101, "dim": 36, "n_layers": 1, "n_heads": 3}, text),
    "ElectraModel": (TEXT | {"embedding_size": 13}, text),
    "DebertaV2Model": (
        TEXT | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
        text,
    ),
    "BloomForCausalLM": ({"vocab_size": 101, "hidden_size": 36, "n_layer": 1, "n_head": 3}, text),
    "GPTNeoXForCausalLM": (TEXT | {"rotary_pct": 0.5}, text),
    "Qwen3ForCausalLM": (DECODER, text),
    "Phi3ForCausalLM": (DECODER, text),
    "T5ForConditionalGeneration": (T5, text_and_answer),
    "MarianModel": (BART | {"decoder_vocab_size": 101}, text_and_answer),
    "HubertModel": (WAVES, wave),
    "ASTModel": (
        LAYERS
        | {
            "num_mel_bins": 19,
            "max_length": 23,
            "patch_size": 7,
            "frequency_stride": 5,
            "time_stride": 3,
        },
        lambda: {"input_values": randn(3, 23, 19)},
    ),
    "ConvNextModel": ({"num_stages": 2, "hidden_sizes": [7, 13], "depths": [1, 1]}, image(29, 35)),
    "PoolFormerModel": (
        {"num_encoder_blocks": 2, "hidden_sizes": [7, 13], "depths": [1, 1]},
        image(29, 35),
    ),
    "Dinov2Model": (PATCHES, image(28, 35)),
    "SiglipVisionModel": (PATCHES, image()),
}


def build(name):
    """The model, and its keyword arguments."""
    torch.manual_seed(0)
    settings, inputs = ARCHITECTURES[name]
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings)).eval()
    with torch.no_grad():
        # Zero biases and layer scales, as first initialised, would hide whole branches.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model, inputs()
