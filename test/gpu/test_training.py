"""Training where a GPU differs: its generator, cuDNN's recurrent layers, and atomics."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

import transroad
from helpers.training import Pair, assert_close, over_all, stock_step


@pytest.mark.dry_run
def test_a_saved_step_with_dropout_moves_between_devices(place, tmp_path):
    """Each step takes 1 from the weights that its mask keeps, and leaves the others."""
    model, x, path = nn.Linear(1000, 1, bias=False), torch.ones(1000), tmp_path / "checkpoint"
    session, optimizer = transroad.Session(engine="triton"), optim.SGD(model.parameters(), lr=0.5)
    session.add_train_step(model, lambda m, x: m(F.dropout(x, 0.5)).sum(), optimizer, "step")(x)
    for device in (place, "cpu"):
        before = session.variables["weight"].read().cpu()
        session.save(path)
        session = transroad.load(path, device, engine="triton")
        session.graphs["step"](x.to(device))
        taken = before - session.variables["weight"].read().cpu()
        assert_close(taken, (taken > 0.5).float())
        assert 400 < taken.sum() < 600


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(6, 8, batch_first=True), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_trains(place, kind):
    session = transroad.Session(place, engine="triton")
    pair = Pair(session, Recurrent(kind).to(place), over_all("momentum"))
    for _ in range(3):
        pair.train((torch.randn(4, 3, 6, device=place), torch.randint(5, (4,), device=place)))
    pair.check()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("deterministic")
def test_an_embeddings_gradient_is_deterministic(route, place):
    """Many terms meet in each row, so atomic additions would round differently on each run."""
    count = 50_000 if place == "cuda" else 50
    table = nn.Embedding(7, 48, device=place)
    batch = torch.randint(7, (count,), device=place), torch.randn(count, 48, device=place)

    def loss_fn(model, ids, slopes):
        return (model(ids) * slopes).sum()

    def trained(how):
        model = copy.deepcopy(table)
        optimizer = optim.SGD(model.parameters(), lr=1)
        if how == "session":
            session = transroad.Session(place, engine="triton")
            session.add_train_step(model, loss_fn, optimizer)(*batch)
            return session.variables["weight"].read()
        fast = torch.compile(loss_fn, backend="transroad", options={"engine": "triton"})
        stock_step(model, optimizer, batch, loss_fn=fast if how == "compile" else loss_fn)
        return model.weight.detach()

    first, *others = (trained(route) for _ in range(4))
    assert all(other.equal(first) for other in others)
    assert_close(first, trained("eager"), tolerance=2e-3)
