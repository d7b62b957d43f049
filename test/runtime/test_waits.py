"""How often the host waits for the simulated device, and that a bad index is still an error."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import transroad
from helpers.language_models import language_model
from helpers.training import assert_close, loss_fn
from helpers.waits import counting_waits
from transroad.engine import triton
from transroad.support.errors import IndexOutOfRange

IDS, LABELS = torch.tensor([1, 6, 1, 0]), torch.tensor([0, 7, 3, 3])


@pytest.fixture
def session():
    with transroad.Session(engine="triton", strict=True) as session:
        yield session


def steady_waits(call):
    call()
    with counting_waits() as waits:
        call()
    return waits


def classifier(sparse=False):
    return nn.Sequential(nn.Embedding(7, 8, sparse=sparse), nn.Dropout(0.1), nn.Linear(8, 8))


def test_a_call_with_no_checks_never_waits(session):
    graph = session.add_graph(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1)))
    assert steady_waits(partial(graph, torch.ones(4, 8))) == []


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rows = nn.Embedding(7, 8), nn.Buffer(torch.zeros(9, 8))

    def forward(self, ids, at):
        return self.rows.index_copy_(0, at, self.table(ids).sort(1)[0]).sum(0)


def test_a_call_with_checks_before_and_after_its_fence_waits_once(session):
    graph, at = session.add_graph(Cache()), torch.arange(4)
    assert steady_waits(partial(graph, IDS, at)) == ["tolist"]
    before = session.state_dict()
    for bad in ((IDS + 1, at + 2), (IDS, at + 6)):
        with pytest.raises(IndexOutOfRange):
            graph(*bad)
    assert_close(session.state_dict(), before, 0)


def test_a_step_with_no_checks_never_waits(session):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    step = session.add_train_step(model, lambda m, x: m(x).sum(), optimizer)
    assert steady_waits(partial(step, torch.ones(4, 8))) == []


@pytest.mark.parametrize("kind", ["dense", "sparse", "vendor"])
def test_a_step_waits_once_and_a_bad_index_writes_nothing(session, kind, monkeypatch):
    model = classifier(sparse=kind == "sparse")
    if kind == "vendor":
        model = model.bfloat16()
        monkeypatch.setattr(triton, "CallVendor", partial(triton.CallVendor, 1, 1))
    step = session.add_train_step(
        model, loss_fn, torch.optim.Adam(model.parameters()), max_grad_norm=1
    )
    assert steady_waits(partial(step, IDS, LABELS)) == ["tolist"]
    assert ("vendor" in str(step.explain().modules[0])) == (kind == "vendor")
    before = {name: x.read() for name, x in session.variables.items()}
    for bad in ((IDS + 1, LABELS), (IDS, LABELS + 1)):
        with pytest.raises(IndexOutOfRange):
            step(*bad)
    assert_close({name: x.read() for name, x in session.variables.items()}, before, 0)
    assert step(IDS, LABELS).isfinite()


def test_both_passes_under_torch_compile_wait_once():
    model = classifier()
    loss = torch.compile(loss_fn, backend="transroad", options={"engine": "triton"})
    loss(model, IDS, LABELS).backward()
    with counting_waits() as waits, torch.compiler.set_stance("fail_on_recompile"):
        loss(model, IDS, LABELS).backward()
    assert waits == ["tolist"]
    with pytest.raises(IndexOutOfRange):
        loss(model, IDS + 1, LABELS)


@pytest.mark.slow
def test_a_token_waits_once_and_a_bad_one_is_an_error(session):
    model = language_model("gpt2", num_hidden_layers=1, hidden_size=12, num_attention_heads=1)
    generator, prompt = session.add_generator(model), torch.tensor([[5, 6], [7, 8]])
    generate = partial(generator.generate, prompt, torch.ones_like(prompt))
    expected = model.generate(prompt, max_new_tokens=4)
    assert generate(max_new_tokens=4).equal(expected)
    short, long = (steady_waits(partial(generate, max_new_tokens=n)) for n in (2, 4))
    assert len(long) - len(short) == 2
    with pytest.raises(IndexOutOfRange):
        generate(max_new_tokens=2, logits_processor=[lambda _, x: F.pad(x, (0, 1), value=1e9)])
    assert generate(max_new_tokens=4).equal(expected)


def test_a_pass_that_is_queued_ahead_changes_nothing_if_the_rows_end(session):
    model = language_model("gpt2", num_hidden_layers=1, hidden_size=12, num_attention_heads=1)
    generator, prompt = session.add_generator(model), torch.tensor([[5, 6]])

    def ending_with(token):
        def force(ids, scores):
            forced = F.one_hot(torch.tensor(token), max(token + 1, scores.shape[1]))[None].float()
            return forced if ids.shape[1] == 4 else scores

        def stop(ids, scores, **_):
            return torch.tensor([ids.shape[1] == 5])

        settings = {"logits_processor": [force], "stopping_criteria": [stop]}
        return generator.generate(prompt, max_new_tokens=9, **settings)

    # The last token is never an input, so it may be one that the model lacks.
    for token in (model.config.vocab_size, 3):
        ids = ending_with(token)
        assert ids.shape == (1, 5) and ids[0, -1] == token
    longer = torch.cat([ids, prompt], 1)
    expected = model.generate(longer, max_new_tokens=3)
    assert generator.generate(longer, max_new_tokens=3).equal(expected)
