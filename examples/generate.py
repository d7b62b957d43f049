"""Prefill and decode as two graphs of one Session: `python -m examples.generate`.

They share one packed copy of the weights, and the KV cache is variables that both write in place.
"""

import torch
import transformers

import transroad
from benchmarks.decoder import Decoder

NAME, CACHE_LENGTH, NEW_TOKENS = "distilbert/distilgpt2", 128, 24


def generate(session: transroad.Session, prompt: torch.Tensor, count: int) -> list[int]:
    session.reset()
    tokens = [session.graphs["prefill"](prompt, torch.tensor(0)).argmax(-1, keepdim=True)]
    for position in torch.arange(count - 1) + prompt.shape[1]:
        tokens.append(session.graphs["decode"](tokens[-1], position).argmax(-1, keepdim=True))
    return [int(token) for token in tokens]


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    decoder = Decoder(transformers.AutoModelForCausalLM.from_pretrained(NAME), CACHE_LENGTH)
    with transroad.Session(strict=True) as session:
        any_length = {"input_ids": {1: torch.export.Dim.AUTO}, "position": None}
        session.add_graph(decoder, name="prefill", dynamic_shapes=any_length)
        session.add_graph(decoder, name="decode")
        for text in ("The road goes", "A compiler is a program that"):
            prompt = tokenizer(text, return_tensors="pt").input_ids
            print(text + tokenizer.decode(generate(session, prompt, NEW_TOKENS)))
        weights = sum(parameter.nbytes for parameter in decoder.parameters())
        print(f"The Session holds {session.variable_bytes / weights:.2f}x the weights' bytes")


if __name__ == "__main__":
    main()
