"""These tests need ttsem, which only the environment of `make compiled-check` has."""

from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("ttsem") else ["*"]


@pytest.fixture(scope="session", autouse=True)
def triton_cache(tmp_path_factory):
    """ttsem switches how Triton prints its IR, which must not reach the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
