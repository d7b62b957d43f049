"""A tiny softmax weight still counts where its value is huge."""

import math

import pytest
import torch
from torch import nn


class Attention(nn.Module):
    def forward(self, query, key, value):
        return nn.functional.scaled_dot_product_attention(query, key, value, scale=1.0)


@pytest.mark.parametrize("position", [0, 3, 299])
@pytest.mark.parametrize(("gap", "huge"), [(70, 1e30), (70, math.inf), (87, 1e38)])
def test_attention_keeps_every_normal_weight(session, position, gap, huge):
    query, key = torch.zeros(1, 1, 16, 16), torch.zeros(1, 1, 300, 16)
    value = torch.ones_like(key)
    query[..., 0], key[0, 0, position, 0], value[0, 0, position] = 1, -gap, huge
    expected = Attention()(query.double(), key.double(), value.double()).float()
    torch.testing.assert_close(session.add_graph(Attention())(query, key, value), expected)
