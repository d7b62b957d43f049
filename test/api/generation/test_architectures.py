"""A generator gives transformers' tokens and logits."""

import pytest
import torch

import transroad
from helpers.language_models import (
    DECODERS,
    ENCODER_DECODERS,
    assert_generates_alike,
    language_model,
    prompts,
)

IN_CI = ("gpt_neo", "t5")


def each_of(kinds):
    marks = {kind: () if kind in IN_CI else pytest.mark.slow for kind in kinds}
    return pytest.mark.parametrize("kind", [pytest.param(x, marks=marks[x]) for x in kinds])


@each_of(DECODERS)
def test_a_decoder(kind):
    model = language_model(kind)
    lm = transroad.Session().add_generator(model)
    first = assert_generates_alike(lm, model, prompts(7))
    assert_generates_alike(lm, model, {"input_ids": torch.cat([first, first[:, :3]], 1)})
    assert_generates_alike(lm, model, prompts(3, 9, 1))


@each_of(ENCODER_DECODERS)
def test_an_encoder_decoder(kind):
    model = language_model(kind)
    lm = transroad.Session().add_generator(model)
    for lengths in ([7], [3, 9, 5]):
        inputs = prompts(*lengths, side="right")
        if kind == "whisper":
            inputs = {"input_features": torch.randn(len(lengths), 7, 30)}
        assert_generates_alike(lm, model, inputs)
    assert_generates_alike(lm, model, inputs, num_beams=3)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_on_the_triton_engine(device):
    model = language_model().to(device)
    lm = transroad.Session(device, engine="triton", strict=True).add_generator(model)
    inputs = {name: x.to(device) for name, x in prompts(3, 6).items()}
    assert_generates_alike(lm, model, inputs, max_new_tokens=3, min_new_tokens=3)
