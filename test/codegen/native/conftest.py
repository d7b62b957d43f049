import llvmlite.binding as llvm
import pytest
import torch

from helpers.engines import Comparison, threads
from helpers.guard_pages import guarded
from transroad.engine.native import NativeEngine
from transroad.runtime.devices.native import NativeDevice
from transroad.runtime.execution.binding import Binding
from transroad.support.target import CPU_TARGETS

NEEDS = {"avx2": "avx2", "avx512": "avx512bw", "neon": "neon"}
RUNNABLE = [name for name, feature in NEEDS.items() if llvm.get_host_cpu_features().get(feature)]


@pytest.fixture(params=RUNNABLE)
def engine(request):
    """A native engine for each target whose code this processor can run."""
    return NativeEngine(CPU_TARGETS[request.param])


@pytest.fixture
def check(engine, monkeypatch):
    """Compares a module with the reference for each of `calls`, on 1, 2 and 5 threads.

    Inputs, results, the arena and scratch memory start out as NaN and lie against a guard page:
    with two threads at their start, and otherwise at their end.
    """
    kept = []

    def allocate(tensor):
        return guarded(tensor, at_end=torch.get_num_threads() != 2)

    def poisoned(_, size):
        kept.append(allocate(torch.full([size], 0xFF, dtype=torch.uint8)))
        return kept[-1]

    def empty_strided(*form, stock=torch.empty_strided, **options):
        like = stock(*form, **options)
        return poisoned(None, like.untyped_storage().nbytes()).view(like.dtype).as_strided(*form)

    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    monkeypatch.setattr(NativeDevice, "allocate", poisoned)
    monkeypatch.setattr(Binding, "scratch", lambda self, size: poisoned(self, size).data_ptr())

    def check(module, calls=({},), **options):
        torch.manual_seed(0)
        comparison = Comparison(module, engine, allocate=allocate)
        for count in (1, 2, 5):
            with threads(count):
                for sizes in calls:
                    comparison.check(**options, **sizes)

    return check
