"""Programs that PyTorch's capture gets wrong by itself."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import transroad


class Windows(nn.Module):
    def forward(self, x):
        y = x + 1
        y.unfold(-1, 2, step=2).neg_()
        return y, x.unfold(0, 2, 1).sum(-1)


def test_a_write_through_unfold_keeps_what_no_window_covers(session):
    model, x = Windows(), torch.randn(3, 5)
    for run in (torch.compile(model, backend="transroad"), session.add_graph(model)):
        assert_close(run(x), model(x))


class Spaced(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x):
        y = x + 1
        self.write(y, y.unfold(-1, 2, 3))
        return y


@pytest.mark.parametrize(
    "write",
    [
        lambda y, windows: windows.neg_(),
        lambda y, windows: windows[1:].unbind(1)[0].detach().zero_(),
        lambda y, windows: windows.unfold(0, 1, 1).add_(1),
    ],
)
def test_other_writes_through_unfold_run_eagerly_or_are_refused(write, session):
    model, x = Spaced(write), torch.randn(3, 8)
    torch.compiler.reset()
    assert_close(torch.compile(model, backend="transroad")(x), model(x))
    with pytest.raises(transroad.Error, match="writes through an unfold"):
        session.add_graph(model)(x)


def test_what_was_read_through_unfold_may_be_written(session):
    model = Spaced(lambda y, windows: y[:, :3].copy_(windows.sum(-1).neg_()))
    assert_close(session.add_graph(model)(x := torch.randn(3, 8)), model(x))


def test_a_written_number_inside_another_input():
    def function(x, y):
        y.neg_()
        return x.add_(1) * 2

    ours, theirs = (x := torch.randn(4)), x.clone()
    compiled = torch.compile(function, backend="transroad", dynamic=True)
    assert_close(compiled(ours, ours[-1]), function(theirs, theirs[-1]))
    assert_close(ours, theirs)


def test_a_number_inside_a_written_input_whose_size_is_specialised():
    def function(x, y):
        return x.add_(1).view(4) * y

    ours, theirs = (x := torch.randn(4)), x.clone()
    compiled = torch.compile(function, backend="transroad", dynamic=True)
    assert_close(compiled(ours, ours[-1]), function(theirs, theirs[-1]))
    assert_close(ours, theirs)


def test_inputs_that_share_memory_hide_no_other_failure(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("another cause")

    monkeypatch.setattr(transroad.Backend, "_compile", fail)
    compiled = torch.compile(lambda x, y: x + y, backend="transroad", dynamic=True)
    with pytest.raises(RuntimeError, match="another cause"):
        compiled(x := torch.randn(3, 4), x[0])


@pytest.mark.parametrize("returns_a_view", [False, True])
def test_written_inputs_that_overlap_at_symbolic_sizes(returns_a_view):
    def function(x, y):
        x.add_(1)
        return y[None] if returns_a_view else y * 2

    compiled = torch.compile(function, backend="transroad", dynamic=True)
    for pick in (lambda x: x[-1], lambda x: x.view(x.shape), lambda x: x[0, 0]):
        for shape in ((3, 4), (5, 6)):
            ours, theirs = (x := torch.randn(shape)), x.clone()
            assert_close(compiled(ours, pick(ours)), function(theirs, pick(theirs)))
            assert_close(ours, theirs)
