"""Rank 0 trains and pushes its weights. Rank 1 serves them, and never builds again.

torchrun --nproc-per-node 2 examples/push_weights.py
"""

import torch
import torch.distributed as dist
from torch import nn

import transroad

dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))


def loss_fn(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))


def train(session: transroad.Session) -> None:
    step = session.add_train_step(model, loss_fn, torch.optim.Adam(model.parameters(), lr=0.01))
    for _ in range(3):
        for _ in range(20):
            step(torch.randn(32, 16))
        session.broadcast(src=0)


def serve(session: transroad.Session) -> None:
    graph, request = session.add_graph(model), torch.randn(64, 16)
    for _ in range(3):
        session.broadcast(src=0)
        print(f"served with loss {loss_fn(graph, request):.2f}, builds {graph.explain().builds}")


with transroad.Session() as session:
    (train if dist.get_rank() == 0 else serve)(session)
dist.destroy_process_group()
