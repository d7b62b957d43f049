"""The benchmark's workloads with random weights, against eager. Simulated, they are tiny."""

import copy

import pytest
import torch

pytest.importorskip("transformers")

from benchmarks import training
from benchmarks.accuracy import max_error, tolerance
from benchmarks.tiny import TINY
from benchmarks.workloads import WORKLOADS

CALLS = 4
"""The first call launches each kernel, and later ones replay a CUDA graph."""


def load(name, place):
    """In float32, whose tolerance is tight. The benchmark checks bfloat16."""
    return (WORKLOADS if place == "cuda" else TINY)[name].load(place, random_weights=True)


def assert_agrees(found, expected):
    assert max_error(found, expected) <= tolerance(expected)


@pytest.mark.parametrize("name", ["minilm-8", "resnet-8"])
@torch.no_grad()
def test_inference(compiled, place, name):
    model, inputs = load(name, place)
    fast = compiled(model)
    for _ in range(CALLS):
        inputs = {key: batch.roll(1, 0) for key, batch in inputs.items()}
        assert_agrees(fast(**inputs), model(**inputs))


@pytest.mark.dry_run
@torch.no_grad()
def test_decoding(compiled, place):
    decoder, inputs = load("smollm-decode", place)
    assert decoder.keys0.any(), "transformers has ignored the cache"
    fast = compiled(copy.deepcopy(decoder))
    token, position = inputs["input_ids"], inputs["position"]
    for _ in range(CALLS):
        logits = decoder(token, position)
        assert_agrees(fast(token, position), logits)
        token, position = logits.argmax(-1, keepdim=True), position + 1


def test_training(route, place):
    model, batch = load("cnn-train", place)
    ours = training.OURS[route](model, batch, place, engine="triton", strict=True)
    eager = training.stock_loop(model, batch, place)
    for _ in range(CALLS):
        assert_agrees(ours(), eager())
