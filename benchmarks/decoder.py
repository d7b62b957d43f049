"""A Hugging Face language model whose static KV cache is a set of buffers."""

import inspect

import torch
import transformers


class Decoder(torch.nn.Module):
    """Takes the tokens from `position` on, and gives the logits that follow the last of them."""

    def __init__(self, model: transformers.PreTrainedModel, length: int, batch: int = 1):
        super().__init__()
        self.model, self.length, config = model, length, model.config
        # Older releases know the cache by its other name, and would silently ignore this one.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self.keyword = "cache" if is_renamed else "past_key_values"
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        for layer in range(config.num_hidden_layers):
            for part in ("keys", "values"):
                slots = torch.zeros(batch, heads, length, width, dtype=model.dtype)
                self.register_buffer(f"{part}{layer}", slots, persistent=False)

    def forward(self, input_ids: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        cache = transformers.StaticCache(self.model.config, self.length)
        for number, layer in enumerate(cache.layers):
            layer.keys, layer.values = (getattr(self, f"{x}{number}") for x in ("keys", "values"))
            layer.cumulative_length, layer.device = position.clone(), position.device
            layer.is_initialized = True
        outputs = self.model(input_ids, use_cache=True, logits_to_keep=1, **{self.keyword: cache})
        return outputs.logits[:, -1]
