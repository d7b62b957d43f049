"""Small versions of the benchmark's vision and language models."""

import pytest
import torch
from torch.testing import assert_close

import transroad
from transroad.codegen.triton.compiler import compile_kernel
from transroad.dialects import kernel
from transroad.support.target import SM90

transformers = pytest.importorskip("transformers")

from benchmarks.decoder import Decoder  # noqa: E402

LAYER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1}


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1])
    return transformers.ResNetForImageClassification(config), (torch.randn(1, 3, 20, 20),)


def vit():
    config = transformers.ViTConfig(**LAYER, num_attention_heads=2, image_size=12, patch_size=4)
    return transformers.ViTForImageClassification(config), (torch.randn(1, 3, 12, 12),)


def gpt2_model():
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def llama_model():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, **LAYER, **heads)
    ).eval()


def decoding(model):
    decoder = Decoder(model, 80)
    decoder(torch.randint(50, (1, 5)), torch.tensor(0))
    return decoder, (torch.tensor([[7]]), torch.tensor(5))


MODELS = {
    "resnet": resnet,
    "vit": vit,
    "gpt2": lambda: decoding(gpt2_model()),
    "llama": lambda: decoding(llama_model()),
}


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_triton_kernels_are_right_and_compile(name):
    model, inputs = MODELS[name]()
    graph = transroad.Session(engine="triton", strict=True).add_graph(model.eval())
    assert_close(graph(*inputs)[0], model(*inputs)[0], atol=1e-4, rtol=0)
    for module in graph.explain().modules:
        for function in kernel.kernels(module).values():
            assert compile_kernel(function, SM90).shared_bytes <= SM90.shared_bytes


def test_a_cache_is_written_in_place_and_its_unused_slots_are_not_read():
    decoder, (token, position) = decoding(llama_model())
    session = transroad.Session(strict=True)
    graph, keys = session.add_graph(decoder), session.variables["keys0"]
    poisoned = keys.read()
    poisoned[:, :, 64:] = torch.nan
    keys.write(poisoned)
    assert_close(graph(token, position), decoder(token, position))
    assert_close(keys.read()[:, :, :64], decoder.keys0[:, :, :64])
    assert graph.explain().workspace_bytes < decoder.keys0.nbytes


@pytest.mark.parametrize(("make", "cache"), [(gpt2_model, None), (llama_model, "static")])
@pytest.mark.slow
def test_generate(make, cache):
    model, backend = make(), transroad.Backend(strict=True)
    settings = {"do_sample": False, "min_new_tokens": 6, "max_new_tokens": 6, "pad_token_id": 0}
    prompt = torch.randint(3, 50, (1, 4))
    expected = model.generate(prompt, cache_implementation=cache, **settings)
    model.compile(backend=backend)
    assert torch.equal(model.generate(prompt, cache_implementation=cache, **settings), expected)
    assert 1 <= backend.report().builds <= 3
