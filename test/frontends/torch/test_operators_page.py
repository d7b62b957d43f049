import pytest
import torch

from helpers.operators_page import PAGE, page


def test_the_page_is_current():
    pins = (PAGE.parents[1] / "constraints.txt").read_text().split()
    if f"torch=={torch.__version__.partition('+')[0]}" not in pins:
        pytest.skip("the page describes the pinned PyTorch")
    assert PAGE.read_text() == page(), "run `make operators-page`"
