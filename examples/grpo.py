"""Reinforcement learning on one set of weights: `python -m examples.grpo`.

SmolLM2 generates in 8 bits, and a GRPO-style step trains LoRA adapters on it to write digits.
"""

import time
from collections.abc import Callable, Iterator

import peft
import torch
import transformers
from torch import Tensor

import transroad

NAME = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["The best thing about this town is", "My friend told me that"]
SAMPLES, NEW_TOKENS = 4, 32


def with_lora(model):
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules=["v_proj", "down_proj"])
    return peft.get_peft_model(model, config)


def adam(model) -> torch.optim.Optimizer:
    return torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)


def loss_fn(model, ids: Tensor, mask: Tensor, advantages: Tensor) -> Tensor:
    """The samples are the current policy's, so GRPO's ratio is 1 and nothing is clipped."""
    seen = mask[:, :-1]
    positions = (seen.cumsum(1) - 1).clamp(min=0)
    logits = model(
        ids[:, :-1], seen, position_ids=positions, use_cache=False, logits_to_keep=NEW_TOKENS
    ).logits
    log_probabilities = logits.log_softmax(-1).gather(-1, ids[:, -NEW_TOKENS:, None])[..., 0]
    return -(advantages[:, None] * log_probabilities).mean()


def rounds(generate: Callable, step: Callable, prompts, reward: Callable) -> Iterator[float]:
    """Gives the mean reward of each round."""
    mask = prompts["attention_mask"].repeat_interleave(SAMPLES, 0)
    mask = torch.nn.functional.pad(mask, (0, NEW_TOKENS), value=1)
    sampling = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": 0}
    while True:
        ids = generate(
            **prompts, **sampling, num_return_sequences=SAMPLES, max_new_tokens=NEW_TOKENS
        )
        rewards = reward(ids[:, -NEW_TOKENS:]).view(-1, SAMPLES)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        step(ids, mask, advantages.flatten())
        yield rewards.mean().item()


def in_a_session(model):
    """A generator and a step on the same variables."""
    session = transroad.Session(precision="int8", keep_master=False)
    lm = session.add_generator(model)
    return lm, session.add_train_step(model, loss_fn, adam(model), max_grad_norm=1.0)


def task():
    """The model, the prompts, and the reward: the share of tokens that are digits."""
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    digits = torch.tensor(tokenizer.convert_tokens_to_ids([*"0123456789"]))
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    return with_lora(model), prompts, lambda ids: torch.isin(ids, digits).float().mean(1)


def main() -> None:
    torch.manual_seed(0)
    model, prompts, reward = task()
    lm, step = in_a_session(model)
    start = time.perf_counter()
    for number, mean in zip(range(30), rounds(lm.generate, step, prompts, reward), strict=False):
        builds = lm.explain().builds + step.explain().builds
        seconds = time.perf_counter() - start
        print(f"round {number}: reward {mean:.2f}, {builds} builds, {seconds:.0f} s")


if __name__ == "__main__":
    main()
