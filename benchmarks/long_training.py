"""The memory that a training step of a small Llama takes, as its sequence grows.

Each figure is from a fresh process: `python -m benchmarks.long_training`.
"""

import argparse
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import transroad

MIB = 1 << 20
VOCABULARY = 1024


def small_llama(length: int) -> nn.Module:
    config = LlamaConfig(
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=VOCABULARY,
        max_position_embeddings=length,
        use_cache=False,
        attn_implementation="sdpa",
    )
    return LlamaForCausalLM(config).train()


def loss_fn(model: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    return model(ids, attention_mask=mask, labels=ids).loss


def measure(contender: str, length: int, padding: int) -> tuple[float, int | None, int]:
    """The second step's loss, the arena's bytes if there is one, and the process's peak bytes."""
    torch.manual_seed(0)
    model, ids = small_llama(length), torch.randint(VOCABULARY, (1, length))
    mask = (torch.arange(length) < length - padding).long()[None]
    optimizer, arena = torch.optim.AdamW(model.parameters()), None
    if contender == "session":
        step = transroad.Session().add_train_step(model, loss_fn, optimizer)
        for _ in range(2):
            loss = step(ids, mask)
        arena = step.explain().workspace_bytes
    else:
        for _ in range(2):
            optimizer.zero_grad()
            loss = loss_fn(model, ids, mask)
            loss.backward()
            optimizer.step()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return loss.item(), arena, peak * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 4096, 8192])
    parser.add_argument("--padding", type=int, default=0, help="how many of them are padding")
    arguments = parser.parse_args()
    print("| Tokens | Contender | Loss | Arena, MiB | Peak, MiB |\n|---|---|---|---|---|")
    for length in arguments.tokens:
        for contender in ("eager", "session"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                run = pool.submit(measure, contender, length, arguments.padding)
                loss, arena, peak = run.result()
            cells = length, contender, f"{loss:.4f}", arena // MIB if arena else "", peak // MIB
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
