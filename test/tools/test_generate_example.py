"""Prefill and decode as two graphs of one Session give eager's text."""

import torch
import transformers

import transroad
from benchmarks.decoder import Decoder
from examples.generate import generate


def test_two_graphs_on_one_cache_give_eagers_text():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_embd=32, n_head=2, vocab_size=97, initializer_range=0.5, eos_token_id=None
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    with transroad.Session(strict=True) as session:
        for name in ("prefill", "decode"):
            session.add_graph(Decoder(model, 16), name=name, share=True)
        for prompt in torch.randint(97, (2, 1, 5)):
            expected = model.generate(prompt, do_sample=False, max_new_tokens=6)[0, 5:]
            assert generate(session, prompt, 6) == expected.tolist()
