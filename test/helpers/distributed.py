"""What each rank does in the tests of collectives. A child process must be able to import it."""

import copy
import os
import signal
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import transroad
from helpers.training import assert_close, loss_fn, mlp, over_all, points, stock_step
from transroad.dialects import task
from transroad.engine import base
from transroad.runtime.collectives import Communicator
from transroad.runtime.tensors.forms import Form


def _step(session, seed=0, **settings):
    torch.manual_seed(seed)
    model = mlp()
    optimizer = over_all("adamw")(model)
    return session.add_train_step(model, loss_fn, optimizer, group=dist.group.WORLD, **settings)


def _share(batch, rank):
    return [x.chunk(dist.get_world_size())[rank] for x in batch]


def follows_one_process(rank, session=None):
    session = session or transroad.Session(strict=True)
    step = _step(session, seed=rank, max_grad_norm=0.3, accumulate=2)
    torch.manual_seed(0)
    optimizer = over_all("adamw")(alone := mlp())
    for _ in range(3):
        batches = points(), points()
        for batch in batches:
            step(*_share(batch, rank))
        stock_step(alone, optimizer, *batches, max_grad_norm=0.3)
    assert_close(session.state_dict(), alone.state_dict())
    (module,) = step.explain().modules
    exchanges = sum(isinstance(op, task.CollectiveOp) for op in module.walk())
    return exchanges, step.explain().conversions


class Crossed(nn.Module):
    """Two layers of one shape. Their gradients are ready in an order that depends on `first`."""

    def __init__(self, first):
        super().__init__()
        self.first, self.layers = first, nn.ModuleList(nn.Linear(12, 10) for _ in range(2))

    def forward(self, x):
        return sum(self.layers[at](x) * (1 + at) for at in (self.first, 1 - self.first))


def overlaps_its_exchanges(rank):
    """With small buckets. Gives the kinds of the tasks, and what a bad label on one rank raises."""
    base.PartitionData = partial(base.PartitionData, bucket_bytes=900)
    session = transroad.Session()
    step = _step(session)
    torch.manual_seed(0)
    optimizer = over_all("adamw")(alone := mlp())
    x, y = _share(batch := points(), rank)
    step(x, y)
    stock_step(alone, optimizer, batch)
    with pytest.raises(transroad.Error) as caught:
        step(x, y + 99 * rank)
    assert_close(session.state_dict(), alone.state_dict())
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Form, "copy_of")
        step(x, y)
    stock_step(alone, optimizer, batch)
    assert_close(session.state_dict(), alone.state_dict())
    (module,) = step.explain().modules
    ops = [op for op in module.walk() if isinstance(op, task.TaskOp)]
    assert all(op.overlapped for op in ops if isinstance(op, task.CollectiveOp))
    return " ".join(op.name.removeprefix("task.") for op in ops), caught.value.message


def has_gradients_in_another_order(rank):
    torch.manual_seed(0)
    model, session = Crossed(rank), transroad.Session()
    alone, batch = copy.deepcopy(model), points()
    step = session.add_train_step(model, loss_fn, over_all("sgd")(model), group=dist.group.WORLD)
    step(*_share(batch, rank))
    stock_step(alone, over_all("sgd")(alone), batch)
    assert_close(session.state_dict(), alone.state_dict())
    return rank


def stores_differently(rank):
    """One rank packs its weights, and the other may not."""
    session = transroad.Session(variable_fusion=rank == 0)
    follows_one_process(rank, session)
    for source in (0, 1):
        torch.manual_seed(source)
        state = mlp().state_dict()
        if rank == source:
            session.load_state_dict(state)
        session.broadcast(source)
        assert_close(session.state_dict(), state, 0)
    return bool(session.variables["0.weight"].road)


def disagrees(rank):
    messages = []
    for odd in (nn.Linear(3, 5), nn.Linear(3, 4, bias=False)):
        session, model = transroad.Session(), odd if rank else nn.Linear(3, 4)
        session.add_graph(model)
        with pytest.raises(transroad.Error) as caught:
            session.broadcast()
        assert_close(session.state_dict(), model.state_dict(), 0)
        messages.append(caught.value.message)
    with pytest.raises(transroad.Error, match="same model"):
        optimizer = over_all("sgd")(model)
        transroad.Session().add_train_step(model, loss_fn, optimizer, group=dist.group.WORLD)
    return messages


def loses_a_rank(rank):
    session = transroad.Session()
    step, exchange = _step(session), dist.all_reduce
    step(*points())
    before = {name: variable.read() for name, variable in session.variables.items()}

    def die_among_the_gradients(tensor, *args, **kwargs):
        if rank == 1 and tensor.is_floating_point():
            os.kill(os.getpid(), signal.SIGKILL)
        return exchange(tensor, *args, **kwargs)

    dist.all_reduce = die_among_the_gradients
    with pytest.raises(transroad.Error, match="no variable was written"):
        step(*points())
    assert_close({name: variable.read() for name, variable in session.variables.items()}, before, 0)
    return rank


def stands_in_for_nccl(rank):
    """How the communicator is made, and which of its exchanges are waited for."""
    seen = []

    class Nccl:
        Options = SimpleNamespace

        def __init__(self, store, rank, size, options):
            seen.append((options._timeout.seconds, os.environ.get("TORCH_NCCL_BLOCKING_WAIT")))
            self._gloo = dist.ProcessGroupGloo(store, rank, size)

        def __getattr__(self, name):
            def wait(*arguments):  # like NCCL's, it has done nothing until then
                seen.append(name)
                getattr(self._gloo, name)(*arguments).wait()

            return lambda *arguments: SimpleNamespace(wait=partial(wait, *arguments))

    dist.get_backend, dist.ProcessGroupNCCL = lambda group: "nccl", Nccl
    group = Communicator(dist.group.WORLD, torch.device("cuda", rank))
    assert not seen and group._backend and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ
    group._place = torch.device("cpu")
    assert group.gather("x" * 99 * rank) == {0: "", 1: "x" * 99}
    group.broadcast(x := torch.full((2,), rank), 1)
    (total,), wait = group.start_sum([x])
    wait()
    assert total.tolist() == [2, 2]
    return seen


def has_a_bad_batch(rank):
    """First a label that is out of range on one rank, and then a batch that cannot be traced."""
    torch.manual_seed(0)
    model = nn.Sequential(mlp(), nn.BatchNorm1d(mlp()[-1].out_features))
    session, messages = transroad.Session(), []
    optimizer = over_all("adamw")(model)
    step = session.add_train_step(model, loss_fn, optimizer, accumulate=2, group=dist.group.WORLD)
    torch.manual_seed(rank)
    for spoil in (lambda x, y: (x, y + 99), lambda x, y: (x[:, 1:], y)):
        before, batch = session.state_dict(), points()
        with pytest.raises(transroad.Error) as caught:
            step(*(spoil(*batch) if rank else batch))
        assert_close(session.state_dict(), before, 0)
        messages.append(caught.value.message[:40])
        step(*batch)
    return messages, dict(session.state_dict())
