"""Small Mixtral and Qwen-MoE models beside eager: a prompt, generating, and a training step."""

import argparse
import copy
from functools import partial

import torch
import transformers
from torch import Tensor, nn

import transroad
from benchmarks import machine
from benchmarks.timing import show_times

COMMON = {"vocab_size": 4096, "hidden_size": 256, "num_hidden_layers": 4, "num_experts_per_tok": 2}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 512}
QWEN = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
MODELS = {
    "mixtral": {"num_local_experts": 8},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 512},
}


def loss(model: nn.Module, ids: Tensor) -> Tensor:
    return model(ids, labels=ids, use_cache=False).loss


def eager_step(model: nn.Module, optimizer: torch.optim.Optimizer, ids: Tensor) -> None:
    optimizer.zero_grad()
    loss(model, ids).backward()
    optimizer.step()


@torch.no_grad()
def compare_inference(kind: str, model: nn.Module, ids: Tensor, rounds: int) -> None:
    session = transroad.Session(strict=True)
    graph, lm = session.add_graph(model), session.add_generator(model)
    runs = {"transroad": graph, "eager": model}
    runs = {name: partial(run, ids[:1], use_cache=False) for name, run in runs.items()}
    torch.testing.assert_close(*(run().logits for run in runs.values()), atol=1e-3, rtol=1e-3)
    show_times(f"{kind}, 128 tokens", runs, rounds, {"transroad": "eager"})
    settings = {"max_new_tokens": 32, "min_new_tokens": 32, "pad_token_id": 0}
    runs = {"transroad": lm, "eager": model}
    runs = {name: partial(x.generate, ids[:1, :16], **settings) for name, x in runs.items()}
    assert torch.equal(*(run() for run in runs.values())), "the tokens differ"
    show_times(f"{kind}, generating 32 equal tokens", runs, rounds, {"transroad": "eager"})


def compare_training(kind: str, ours: nn.Module, ids: Tensor, rounds: int) -> None:
    theirs = copy.deepcopy(ours)
    first, second = (torch.optim.AdamW(x.parameters(), lr=1e-5) for x in (ours, theirs))
    step = transroad.Session(strict=True).add_train_step(ours, loss, first)
    runs = {"transroad": partial(step, ids), "eager": partial(eager_step, theirs, second, ids)}
    show_times(f"{kind}, a step of AdamW on 4 x 128", runs, rounds, {"transroad": "eager"})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print(machine.describe("cpu"))
    for kind, settings in MODELS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **COMMON | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        ids = torch.randint(3, config.vocab_size, (4, 128))
        compare_inference(kind, model.eval(), ids, rounds)
        compare_training(kind, model.train(), ids, rounds)


if __name__ == "__main__":
    main()
