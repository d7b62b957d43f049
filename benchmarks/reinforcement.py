"""A round of `examples/grpo.py`, beside the same loop in eager PyTorch."""

import argparse
import copy
import logging
import statistics

import torch

from benchmarks import machine
from benchmarks.timing import call_ms
from examples import grpo

BUILDING_ROUNDS = 2


def eager_step(model: torch.nn.Module):
    optimizer = grpo.adam(model)

    def step(*batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        grpo.loss_fn(model, *batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.reinforcement", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--timed", type=int, default=5, help="the rounds that eager runs too")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(machine.describe("cpu"))
    torch.manual_seed(0)
    model, prompts, reward = grpo.task()
    twin = copy.deepcopy(model)
    lm, step = grpo.in_a_session(model)
    ours = grpo.rounds(lm.generate, step, prompts, reward)
    eager = grpo.rounds(twin.generate, eager_step(twin), prompts, reward)
    rewards, builds, times = [], [], []
    for number in range(arguments.rounds):
        our_ms = call_ms(lambda: rewards.append(next(ours)), "cpu")
        builds.append(lm.explain().builds + step.explain().builds)
        if 0 <= number - BUILDING_ROUNDS < arguments.timed:
            times.append((our_ms, call_ms(lambda: next(eager), "cpu")))
    our_ms, eager_ms = map(statistics.median, zip(*times, strict=True))
    print(f"A round: {our_ms:.0f} ms, eager {eager_ms:.0f} ms, {eager_ms / our_ms:.2f}x")
    print(f"Rewards: {' '.join(f'{x:.2f}' for x in rewards)}")
    print(f"Builds after the first, second and last round: {builds[0]}, {builds[1]}, {builds[-1]}")


if __name__ == "__main__":
    main()
