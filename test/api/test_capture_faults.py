"""Programs that PyTorch's capture gets wrong by itself."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close


class Windows(nn.Module):
    def forward(self, x):
        y = x + 1
        y.unfold(-1, 2, step=2).neg_()
        return y, x.unfold(0, 2, 1).sum(-1)


def test_a_write_through_unfold_keeps_what_no_window_covers(session):
    model, x = Windows(), torch.randn(3, 5)
    for run in (torch.compile(model, backend="transroad"), session.add_graph(model)):
        assert_close(run(x), model(x))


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
