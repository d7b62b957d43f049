"""A test that takes `place` runs on a GPU, or with `--simulate` on the simulated device."""

import warnings

import pytest
import torch

import transroad
from helpers.engines import needs_gpu


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        is_simulated = metafunc.config.getoption("simulate")
        place = "cpu" if is_simulated else pytest.param("cuda", marks=needs_gpu)
        metafunc.parametrize("place", [place])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_fallback_to_plain_launches():
    """Its answers are right, so a driver that refuses our graphs would go unnoticed."""
    warnings.filterwarnings("error", "kernels are launched one by one")


@pytest.fixture(params=["session", "compile"])
def route(request):
    return request.param


@pytest.fixture
def compiled(route, place):
    """Makes a module run on Triton kernels alone, by each route."""

    def compiled(model, **options):
        options |= {"engine": "triton", "strict": True}
        if route == "session":
            return transroad.Session(place, **options).add_graph(model)
        return torch.no_grad()(torch.compile(model, backend="transroad", options=options))

    return compiled
