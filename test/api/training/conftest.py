import pytest

import transroad


@pytest.fixture
def session():
    with transroad.Session(strict=True) as session:
        yield session
