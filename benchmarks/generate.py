"""Hugging Face's `generate()` after `model.compile(backend="transroad")`, beside eager.

Checks that the greedy text is eager's, counts the builds, and times a prompt of a new length.
"""

import argparse
import copy
import statistics
import sys
from functools import partial

import torch

import transroad
from benchmarks import machine
from benchmarks.models import GPT2, SMOLLM
from benchmarks.timing import call_ms

MODELS = {"gpt2": GPT2, "smollm": SMOLLM}
NEW_TOKENS = 64
FIRST_LENGTHS, LATER_LENGTHS = (9, 14), (11, 17, 23)


def greedy(model: torch.nn.Module, prompt: torch.Tensor, cache: str | None) -> torch.Tensor:
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        cache_implementation=cache,
        pad_token_id=0,
    )


def speed_up(models: dict[str, torch.nn.Module], length: int, cache: str | None) -> float:
    """Exits if the texts differ."""
    prompt, texts, times = torch.randint(1000, 30000, (1, length)), [], []
    for model in models.values():
        run = partial(greedy, model, prompt, cache)
        times.append(call_ms(lambda run=run: texts.append(run()), "cpu"))
    if not torch.equal(*texts):
        sys.exit(f"The text for a prompt of {length} tokens is not eager's")
    return times[0] / times[1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generate", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--cache", choices=["static"], help="default: the growing one")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()
    print(machine.describe("cpu"))
    eager = MODELS[arguments.model].load(arguments.random_weights)
    models, backend = {"eager": eager, "ours": copy.deepcopy(eager)}, transroad.Backend(strict=True)
    models["ours"].compile(backend=backend)
    torch.manual_seed(0)
    for length in FIRST_LENGTHS:
        speed_up(models, length, arguments.cache)
    speeds = [speed_up(models, length, arguments.cache) for length in LATER_LENGTHS]
    print(f"\n{NEW_TOKENS} greedy tokens are eager's, in {backend.report().builds} builds")
    worst, median = min(speeds), statistics.median(speeds)
    print(f"On new prompt lengths: worst {worst:.2f}x eager, median {median:.2f}x")


if __name__ == "__main__":
    main()
