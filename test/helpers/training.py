"""Small models to train, and eager PyTorch's loop to compare with."""

import copy
from functools import partial

import torch
from torch import nn, optim
from torch.nn import functional as F


def cnn(widths=(8, 16), side=8, norm=nn.BatchNorm2d):
    layers, channels = [], 3
    for width in widths:
        convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        layers += [convolution, norm(width), nn.ReLU(), nn.MaxPool2d(2)]
        channels, side = width, side // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * side * side, 10))


def images(batch=6, side=8):
    return torch.randn(batch, 3, side, side), torch.randint(10, (batch,))


class Block(nn.Module):
    """Its keys have no bias, whose gradient would be rounding noise that Adam blows up."""

    def __init__(self, width, dropout):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(2 * width, width),
        )

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.mlp(x)


class Transformer(nn.Module):
    """A language model whose head is tied to its embedding."""

    def __init__(self, layers=1, width=24, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(37, width), nn.Linear(width, 37)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(layers)))
        self.embedding.weight = self.head.weight

    def forward(self, ids):
        return self.head(self.blocks(self.embedding(ids))).transpose(1, 2)


def tokens(batch=4, length=7):
    return torch.randint(37, (batch, length)), torch.randint(37, (batch, length))


def mlp():
    return nn.Sequential(nn.Linear(12, 20), nn.Tanh(), nn.Linear(20, 10))


def points(batch=8):
    return torch.randn(batch, 12), torch.randint(10, (batch,))


def loss_fn(model, x, y):
    return F.cross_entropy(model(x), y)


def stock_step(model, optimizer, *batches, loss_fn=loss_fn, max_grad_norm=None):
    """One update from the mean gradient of `batches`. Gives their losses."""
    optimizer.zero_grad()
    losses = [loss_fn(model, *batch) for batch in batches]
    (sum(losses) / len(losses)).backward()
    if max_grad_norm:
        nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
    optimizer.step()
    return [loss.detach() for loss in losses]


def assert_close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(
        ours, theirs, rtol=tolerance * 10, atol=tolerance, check_device=False
    )


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.05),
    "momentum": partial(optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01, dampening=0.1),
    "nesterov": partial(optim.SGD, lr=0.05, momentum=0.8, nesterov=True),
    "adam": partial(optim.Adam, lr=0.003, weight_decay=0.01),
    "adamw": partial(optim.AdamW, lr=0.003, weight_decay=0.1, betas=(0.8, 0.99)),
    "amsgrad": partial(optim.Adam, lr=0.003, amsgrad=True, maximize=True),
}
MODELS = {
    "cnn": (cnn, images),
    "transformer": (Transformer, tokens),
}


class Pair:
    """A model in a Session, and its twin in eager PyTorch."""

    def __init__(self, session, model, make, loss=loss_fn, **settings):
        self.session, self.model, self.twin = session, model, copy.deepcopy(model)
        self.optimizers = [make(x) for x in (self.model, self.twin)]
        self.step = session.add_train_step(model, loss, self.optimizers[0], **settings)
        self.eager = partial(stock_step, loss_fn=loss, max_grad_norm=settings.get("max_grad_norm"))

    def train(self, *batches):
        ours = [self.step(*(x.to(self.session.device) for x in batch)) for batch in batches]
        assert_close(ours, self.eager(self.twin, self.optimizers[1], *batches))

    def check(self):
        assert_close(self.session.state_dict(), self.twin.state_dict())
        self.step.write_back()
        assert_close(self.model.state_dict(), self.twin.state_dict())
        assert_close(*(x.state_dict()["state"] for x in self.optimizers))


def over_all(name):
    return lambda model: OPTIMIZERS[name](model.parameters())
