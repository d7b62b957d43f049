"""The benchmark's models, as compiled, give eager's answer. All but MiniLM are made small."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from compiled.cases import assert_close
from compiled.engine import checked_engine
from torch.utils._pytree import tree_leaves

import transroad
from benchmarks import training
from benchmarks.decoder import Decoder
from benchmarks.models import GPT2, MINILM, RESNET, SMOLLM, VIT
from benchmarks.workloads import tokens

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
LAYERS = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
SMALL = {
    "resnet": (RESNET, {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 2]}),
    "vit": (VIT, LAYERS | {"num_attention_heads": 3, "image_size": 48}),
    "gpt2": (GPT2, {"n_embd": 96, "n_head": 3, "n_layer": 2, "vocab_size": 301}),
    "smollm": (SMOLLM, LAYERS | {"num_attention_heads": 6, "head_dim": 16, "vocab_size": 301}),
}

both_routes = pytest.mark.parametrize("route", ["session", "compile"])
# A GPU's benchmark is in bfloat16, and float32 shows smaller errors.
both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=["float32", "bfloat16"])


def small(name, dtype):
    source, changes = SMALL[name]
    model = replace(source, config={**source.config, **changes}).load(random_weights=True)
    for parameter in model.parameters():  # zero biases would hide their loads
        parameter.data += 0.02 * torch.randn_like(parameter)
    return model.to(dtype)


@torch.no_grad()
def check(model, route, dtype, *calls):
    """Each call is given as its keyword arguments."""
    engine = checked_engine()
    if route == "session":
        ours = transroad.Session(engine=engine, strict=True).add_graph(model)
    else:
        ours = torch.compile(deepcopy(model), backend=transroad.Backend(engine=engine, strict=True))
    for inputs in calls:
        found, expected = tree_leaves(ours(**inputs)), tree_leaves(model(**inputs))
        for a, b in zip(found, expected, strict=True):
            assert_close(a, b, TOLERANCES[dtype])
    assert engine.executables


@both_routes
@both_dtypes
def test_minilm(route, dtype):
    """With its pretrained weights, if they can be had."""
    check(MINILM.load().to(dtype), route, dtype, tokens(batch=2, length=9, padded_from=6))


@both_routes
@both_dtypes
@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_classifying_images(name, route, dtype):
    check(small(name, dtype), route, dtype, {"pixel_values": torch.randn(2, 3, 48, 48).to(dtype)})


@both_routes
@both_dtypes
@pytest.mark.parametrize("name", ["gpt2", "smollm"])
def test_decoding(name, route, dtype):
    """The second token reads what the first wrote to the cache."""
    decoder = Decoder(small(name, dtype), length=80).eval()
    with torch.no_grad():
        decoder(torch.randint(301, (1, 63)), torch.tensor(0))
    calls = [{"input_ids": torch.tensor([[n]]), "position": torch.tensor(n)} for n in (63, 64)]
    check(decoder, route, dtype, *calls)


@both_routes
def test_training_a_cnn(route):
    """Each loss but the first follows from the steps before it."""
    model, batch, engine = training.small_cnn(), training.labelled_images(2), checked_engine()
    if route == "session":
        step = training.in_session(model, batch, "cpu", engine=engine, strict=True)
    else:
        backend = transroad.Backend(engine=engine, strict=True)
        step = training.stock_loop(model, batch, "cpu", backend=backend)
    eager = training.stock_loop(model, batch, "cpu")
    for _ in range(2):
        assert_close(step(), eager(), TOLERANCES[torch.float32])
    assert engine.executables
