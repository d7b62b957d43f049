"""Counts the calls of PyTorch at which the host would wait, were the tensors on a GPU."""

from contextlib import contextmanager

import pytest
import torch

_READS = ("item", "tolist", "numpy", "cpu", "equal", "nonzero", "unique")
_CONVERSIONS = ("__bool__", "__int__", "__float__", "__index__")


@contextmanager
def counting_waits():
    """Gives a list of their names. A tensor that is made from Python's data is a blocking copy."""
    waits = []

    def counted(owner, name, does_wait=lambda options: True):
        stock = getattr(owner, name)

        def call(*arguments, **options):
            waits.extend([name] * does_wait(options))
            return stock(*arguments, **options)

        patch.setattr(owner, name, call)

    with pytest.MonkeyPatch.context() as patch:
        for name in (*_READS, *_CONVERSIONS):
            counted(torch.Tensor, name)
        counted(torch, "equal")
        for name in ("tensor", "as_tensor"):  # a graph's own device is never given as a string
            counted(torch, name, lambda options: isinstance(options.get("device"), torch.device))
        yield waits
