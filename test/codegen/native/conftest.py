import llvmlite.binding as llvm
import pytest
import torch

from helpers.emulation import EmulatedEngine
from helpers.engines import Comparison, threads
from helpers.guard_pages import guarded
from transroad.engine.native import NativeEngine
from transroad.runtime.devices.native import NativeDevice
from transroad.runtime.execution.binding import Binding
from transroad.support.target import CPU_TARGETS

NEEDS = {"avx2": "avx2", "avx512": "avx512bw", "neon": "neon"}
RUNNABLE = [name for name, feature in NEEDS.items() if llvm.get_host_cpu_features().get(feature)]


def pytest_generate_tests(metafunc):
    """A module may have `TARGETS` of its own for this CPU, and `NEON_TARGETS` for the emulator."""
    if "engine" in metafunc.fixturenames and not _is_parametrized(metafunc, "engine"):
        if metafunc.config.getoption("neon"):
            targets = getattr(metafunc.module, "NEON_TARGETS", {"neon": CPU_TARGETS["neon"]})
        else:
            targets = getattr(metafunc.module, "TARGETS", {x: CPU_TARGETS[x] for x in RUNNABLE})
        metafunc.parametrize("engine", targets.values(), ids=[*targets], indirect=True)


def _is_parametrized(metafunc, name):
    return any(name in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))


@pytest.fixture
def engine(request):
    """A native engine for each target whose code this processor can run, or emulate."""
    return (EmulatedEngine if request.config.getoption("neon") else NativeEngine)(request.param)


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
        for count in (2,) if isinstance(engine, EmulatedEngine) else (1, 2, 5):
            with threads(count):
                for sizes in calls:
                    comparison.check(**options, **sizes)

    return check
