"""What the checks of a Session against plain PyTorch share."""

from functools import partial

import torch
from torch import nn, optim

# Adam's usual eps would blow up a gradient that is only rounding noise.
OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.05),
    "SGD with momentum": partial(optim.SGD, lr=0.05, momentum=0.8, weight_decay=0.01),
    "Adam": partial(optim.Adam, lr=0.02, eps=1e-3),
    "AdamW": partial(optim.AdamW, lr=0.02, eps=1e-3, weight_decay=0.1, amsgrad=True),
}


def draw_engine(rng, share_of_default=0.15):
    """The reference engine builds fastest."""
    return None if rng.random() < share_of_default else "reference"


def generator_of(rng):
    """Data must not come from PyTorch's own generator, which a module may seed."""
    return torch.Generator().manual_seed(rng.getrandbits(32))


def assert_same(ours, theirs, what):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4, msg=lambda x: f"{what}: {x}")


class EagerStep:
    """The loop that `add_train_step` stands for."""

    def __init__(self, model, loss_fn, optimizer, accumulate=1, max_grad_norm=None):
        self.model, self.loss_fn, self.optimizer = model, loss_fn, optimizer
        self.accumulate, self.max_grad_norm = accumulate, max_grad_norm
        self.calls = 0
        """Since the last update."""

    def __call__(self, *batch):
        loss = self.loss_fn(self.model, *batch)
        (loss / self.accumulate).backward()
        self.calls += 1
        if self.calls == self.accumulate:
            if self.max_grad_norm:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
            self.optimizer.step()
            self.zero_grad()
        return loss.detach()

    def zero_grad(self):
        self.optimizer.zero_grad()
        self.calls = 0
