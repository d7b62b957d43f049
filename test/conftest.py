import pytest


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Subprocesses inherit it, so no test reads or writes the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRANSROAD_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TRANSROAD_CACHE_MB", raising=False)
        yield
