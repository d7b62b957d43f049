import pytest
import torch

import transroad


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def session():
    with transroad.Session() as session:
        yield session
