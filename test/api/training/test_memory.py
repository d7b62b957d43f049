"""What a step keeps for its backward pass."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import transroad

ROWS, WIDTH = 256, 8


def arena_of_a_right_step(model, loss_fn, *batch):
    eager = copy.deepcopy(model)
    step = transroad.Session().add_train_step(model, loss_fn, optim.SGD(model.parameters(), 0.1))
    loss = loss_fn(eager, *batch)
    loss.backward()
    optim.SGD(eager.parameters(), 0.1).step()
    torch.testing.assert_close(step(*batch), loss)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    return step.explain().workspace_bytes


def test_a_checkpoint_keeps_only_its_input():
    def blocks():
        layers = lambda: (nn.Linear(WIDTH, 200), nn.Tanh(), nn.Linear(200, WIDTH))  # noqa: E731
        return nn.ModuleList(nn.Sequential(*layers()) for _ in range(6))

    def loss_with(call):
        def loss_fn(model, x):
            for block in model:
                x = x + call(block, x)
            return x.square().mean()

        return loss_fn

    x, hidden = torch.randn(ROWS, WIDTH), ROWS * 200 * 4
    kept = arena_of_a_right_step(blocks(), loss_with(lambda block, x: block(x)), x)
    dropped = loss_with(lambda block, x: checkpoint(block, x, use_reentrant=False))
    assert arena_of_a_right_step(blocks(), dropped, x) < 3 * hidden < 6 * hidden < kept


def test_a_checkpoint_updates_statistics_once():
    def loss_fn(model, x):
        return checkpoint(model, x, use_reentrant=False).square().mean()

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())
    transroad.Session().add_train_step(model, loss_fn, optim.SGD(model.parameters()))(
        torch.randn(9, 4)
    )
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda model, x, labels: cross_entropy(model(x), labels, ignore_index=int(ROWS / 2)),
        lambda model, x, labels: model(x).log_softmax(-1).gather(-1, labels[:, None]).mean(),
    ],
    ids=["cross_entropy", "gather"],
)
def test_a_loss_has_two_tensors_as_large_as_the_logits(loss_fn):
    words = 3000
    batch = torch.randn(ROWS, WIDTH), torch.arange(ROWS)
    assert arena_of_a_right_step(nn.Linear(WIDTH, words), loss_fn, *batch) < 2.2 * ROWS * words * 4
