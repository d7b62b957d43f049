"""Hugging Face models compile whole, and agree with eager PyTorch."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import transroad

pytest.importorskip("transformers")

from helpers.architectures import ARCHITECTURES, build


def tensors(output):
    return [x for x in tree_leaves(output.to_tuple()) if torch.is_tensor(x)]


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
@pytest.mark.slow
def test_agrees_with_eager(name):
    (model, inputs), backend = build(name), transroad.Backend(strict=True)
    ours = torch.compile(model, backend=backend, fullgraph=True)(**inputs)
    torch.testing.assert_close(tensors(ours), tensors(model(**inputs)), rtol=1e-4, atol=1e-4)
    assert backend.report().kernels
