import gc
import logging
import os
from logging.handlers import BufferingHandler

import pytest

# Workers share the cores, so a thread that has nothing to do must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch  # OpenMP reads that setting as it is loaded.

import transroad

MOST_TELLING = ("test/gpu/", "test/codegen/", "test/runtime/", "test/api/")
"""The order of a GPU's tests, whose time may run out."""


def pytest_addoption(parser):
    parser.addoption("--simulate", action="store_true", help="run test/gpu on the simulated device")
    parser.addoption("--neon", action="store_true", help="run test/codegen/native under qemu-user")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line("markers", "slow: is left to `make test-slow`")
    config.addinivalue_line("markers", "dry_run: is in the dry run of the commands for a GPU")


def pytest_collection_modifyitems(items):
    def rank(item):
        is_for_gpu = item.get_closest_marker("gpu") is not None
        return [is_for_gpu and item.nodeid.startswith(folder) for folder in MOST_TELLING]

    items.sort(key=rank, reverse=True)


def pytest_collection_finish():
    """Each full collection would otherwise walk all that torch and transformers have imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_runtest_logfinish():
    """A stray access fails all later CUDA calls of its process, so xdist must start another."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Subprocesses inherit it, so no test reads or writes the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRANSROAD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TRANSROAD_CACHE_MB", raising=False)
        yield


@pytest.fixture
def logged(monkeypatch):
    """Gives a list that gets the records of the named logger."""

    def records_of(name):
        handler = BufferingHandler(capacity=1000)
        monkeypatch.setattr(logging.getLogger(name), "handlers", [handler])
        return handler.buffer

    return records_of


@pytest.fixture(autouse=True)
def exact_cudnn(request):
    """By default, eager's convolutions and recurrent layers round to TF32 on a GPU."""
    if request.node.get_closest_marker("gpu"):
        request.getfixturevalue("monkeypatch").setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def session():
    with transroad.Session() as session:
        yield session
