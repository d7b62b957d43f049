"""Workloads that train: one step of SGD with momentum, on each contender's own copy of a model."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

import transroad

Run = Callable[[], torch.Tensor]
Batch = dict[str, torch.Tensor]


def small_cnn(widths: Sequence[int] = (32, 64, 128), side: int = 32) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((3, *widths)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
        side //= 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(widths[-1] * side * side, 10))


def labelled_images(batch: int, side: int = 32) -> Batch:
    return {"x": torch.randn(batch, 3, side, side), "y": torch.randint(10, (batch,))}


def loss_fn(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(x), y)


def _with_optimizer(model: nn.Module) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = copy.deepcopy(model).train()
    return model, torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)


def stock_loop(model: nn.Module, batch: Batch, device: str, **settings: Any) -> Run:
    """With `settings`, the loss is under `torch.compile`."""
    model, optimizer = _with_optimizer(model)
    loss_of = torch.compile(loss_fn, **settings) if settings else loss_fn

    @torch.enable_grad()
    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(model, **batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def with_backend(model: nn.Module, batch: Batch, device: str, **options: Any) -> Run:
    return stock_loop(model, batch, device, backend="transroad", options=options)


def in_session(model: nn.Module, batch: Batch, device: str, **options: Any) -> Run:
    model, optimizer = _with_optimizer(model)
    step = transroad.Session(device, **options).add_train_step(model, loss_fn, optimizer)
    return partial(step, **batch)


def inductor(model: nn.Module, batch: Batch, device: str) -> Run:
    """At its fastest: on a GPU, `max-autotune` brings CUDA graphs too."""
    return stock_loop(model, batch, device, mode="max-autotune" if device == "cuda" else "default")


OURS = {"compile": with_backend, "session": in_session}
PEERS = {"eager": stock_loop, "inductor": inductor}
