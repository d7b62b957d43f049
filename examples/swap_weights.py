"""New weights under a live model: the next call sees them, and nothing is built again."""

import torch
from torch import nn

import transroad


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))


x = torch.randn(8, 64)
with transroad.Session() as session:
    graph = session.add_graph(make_model(), example=((x,), {}))
    print("0.weight is stored by way of", session.variables["0.weight"].road)

    retrained = make_model()
    session.load_state_dict(retrained.state_dict())

    torch.testing.assert_close(graph(x), retrained(x))
    print("The new weights answer. Builds:", graph.explain().builds)
