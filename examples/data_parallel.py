"""Each rank trains on batches of its own, and all keep the same weights.

torchrun --nproc-per-node 2 examples/data_parallel.py
"""

import torch
import torch.distributed as dist
from torch import nn

import transroad

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def loss_fn(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))


with transroad.Session() as session:
    step = session.add_train_step(model, loss_fn, optimizer, group=dist.group.WORLD)
    losses = [step(torch.randn(32, 16)) for _ in range(100)]

checksum = sum(parameter.sum() for parameter in model.parameters())
print(f"rank {dist.get_rank()}: loss {losses[0]:.2f} to {losses[-1]:.2f}, weights {checksum:.6f}")
dist.destroy_process_group()
