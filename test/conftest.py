import gc
import os

import pytest

# Workers share the cores, so a thread that has nothing to do must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_finish():
    """Each full collection would otherwise walk all that torch and transformers have imported."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Subprocesses inherit it, so no test reads or writes the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRANSROAD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TRANSROAD_CACHE_MB", raising=False)
        yield
