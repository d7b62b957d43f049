"""Branching graphs on several streams. The simulated device picks another order on each call."""

from itertools import count

import pytest
import torch

from helpers.branching_graphs import branching_graph
from helpers.engines import Comparison, needs_gpu
from transroad.dialects import task
from transroad.dialects.ordering import check_order, stream_of
from transroad.engine.triton import TritonEngine
from transroad.runtime.binding import Binding
from transroad.runtime.replay import RECORDINGS_KEPT
from transroad.support.errors import Error
from transroad.transforms.driver import functions
from transroad.transforms.pipeline import lowering_passes
from transroad.transforms.running import run_passes


def streams_of(module):
    return {stream_of(op) for op in module.walk() if isinstance(op, task.LaunchOp)}


class Memory:
    """Frees nothing, and after `rewind` gives the same addresses again."""

    def __init__(self, monkeypatch):
        self._kept, self._turns, stock = {}, count(), torch.empty_strided
        monkeypatch.setattr(torch, "empty_strided", lambda *a, **k: self._next(stock(*a, **k)))

    def _next(self, tensor):
        if tensor.dtype is torch.uint8:  # an arena, which is made once
            return tensor
        return self._kept.setdefault(next(self._turns), tensor)

    def place(self, tensor):
        return self._next(tensor).copy_(tensor)

    def rewind(self):
        self._turns = count(-(1 << 20))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("seed", range(6))
def test_first_run_replay_and_fixed_places(seed, place, monkeypatch):
    torch.manual_seed(seed)
    engine, memory, fixed = TritonEngine(), Memory(monkeypatch), []
    comparison = Comparison(branching_graph(seed), engine, place, allocate=memory.place)
    assert len(streams_of(comparison.loaded.modules[0])) >= 2
    spare, record, recordings = Binding.spare, engine.device.record, []
    monkeypatch.setattr(Binding, "spare", lambda *a: fixed.append(a) or spare(*a))
    monkeypatch.setattr(engine.device, "record", lambda *a: recordings.append(a) or record(*a))

    for call in range(3):
        memory.rewind()
        comparison.check(n=3)
        assert bool(recordings) == (call > 0) and not fixed
    recordings.clear()
    for _ in range(RECORDINGS_KEPT + 2):
        comparison.check(n=3)
    assert recordings and fixed
    comparison.check(n=5)


@pytest.mark.parametrize("seed", range(100, 116))
def test_every_wait_is_needed(seed):
    module = branching_graph(seed, steps=14)
    run_passes(module, lowering_passes(streams=2 + seed % 3))
    assert 2 <= len(streams_of(module)) <= 2 + seed % 3
    (block,) = (function.body.block for function in functions(module))
    for wait in [op for op in block.ops if isinstance(op, task.WaitOp)]:
        after = wait.next_op
        wait.detach()
        with pytest.raises(Error, match="is not ordered after"):
            check_order(block)
        block.insert_op_before(wait, after)
