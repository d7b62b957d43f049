"""Equal layers are traced once, and layers that differ in any way are told apart."""

import peft
from transformers.models.llama.modeling_llama import LlamaAttention

import transroad
from helpers.language_models import assert_generates_alike, language_model, prompts
from transroad.dialects import ge


def traced_layers(model):
    """For each layer that is a call, the one that was traced for it."""
    lm = transroad.Session(engine="reference").add_generator(model)
    assert_generates_alike(lm, model, prompts(5), max_new_tokens=2, min_new_tokens=2)
    (trace,) = lm._source.standalone_traces()
    return [int(x.replacing.data.split(".")[-2]) for x in ge.calls_in(trace.module)]


def test_an_attribute_or_a_hook_makes_another_kind():
    model = language_model(num_hidden_layers=6)
    model.model.layers[2].self_attn.scaling *= 3
    model.model.layers[3].mlp.register_forward_hook(lambda module, args, result: -result)
    model.model.layers[4].register_forward_hook(lambda module, args, result: 2 * result)
    assert traced_layers(model) == [0, 0, 2, 3, 0, 0]


def test_layers_with_adapters_are_repeated():
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(language_model(num_hidden_layers=3), config).eval()
    assert traced_layers(model) == [0, 0, 0]


def test_a_layer_that_computes_with_its_number_is_not_repeated(monkeypatch):
    stock = LlamaAttention.forward

    def forward(self, *args, **kwargs):
        result, weights = stock(self, *args, **kwargs)
        return -result if self.layer_idx == 1 else result, weights

    monkeypatch.setattr(LlamaAttention, "forward", forward)
    assert traced_layers(language_model()) == []
