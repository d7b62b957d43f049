"""`nn.Embedding(sparse=True)` updates only the rows that a batch names."""

from functools import partial

import pytest
import torch
from torch import nn, optim

import transroad
from helpers.engines import ENGINES
from helpers.training import Pair, assert_close, loss_fn


def bag(**settings):
    table = nn.Embedding(30, 5, sparse=True, **settings)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(15, 10))


def ids():
    """With repeats, and none of the last ten."""
    return torch.randint(20, (9, 3)), torch.randint(10, (9,))


def sgd(model, **settings):
    return optim.SGD(model.parameters(), lr=0.2, **settings)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("momentum", "accumulate"), [(0, 1), (0, 2), (0.9, 1)])
def test_sgd_follows_eager(engine, momentum, accumulate):
    with transroad.Session(engine[1], engine=engine[0], strict=True) as session:
        make = partial(sgd, momentum=momentum)
        pair = Pair(session, bag(padding_idx=2), make, accumulate=accumulate)
        for _ in range(3):
            pair.train(*(ids() for _ in range(accumulate)))
        assert_close(session.state_dict(), pair.twin.state_dict())


def test_clipping_counts_a_repeated_row_once(session):
    pair = Pair(session, bag(), sgd, max_grad_norm=0.1)
    pair.twin[0].sparse = False
    pair.train(ids())
    pair.check()


def test_adam_is_lazy_and_leaves_other_rows_alone(session):
    pair = Pair(session, bag(), lambda model: optim.Adam(model[0].parameters(), 0.1, eps=1e-12))
    pair.optimizers[1] = optim.SparseAdam(pair.twin[0].parameters(), 0.1, eps=1e-12)
    for _ in range(4):
        pair.train(ids())
    assert_close(session.state_dict(), pair.twin.state_dict())


def test_a_step_needs_no_memory_like_the_tables(session):
    model = bag()
    model[0] = nn.Embedding(50_000, 5, sparse=True)
    step = session.add_train_step(model, loss_fn, optim.AdamW(model.parameters()))
    step(*ids())
    assert step.explain().workspace_bytes < 50_000
    assert torch.equal(session.variables["0.weight"][20:].read(), model[0].weight[20:])


def test_a_table_that_is_also_a_head_gets_a_dense_gradient(session):
    def loss(model, x, y):
        return nn.functional.cross_entropy(model[0](x).sum(1) @ model[0].weight.T, y)

    pair = Pair(session, bag(), sgd, loss)
    pair.train(ids())
    pair.check()
