"""A LoRA update, added to a packed weight in place by a second graph of the same Session."""

import torch
from torch import nn

import transroad

model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 16))
x, down, up = torch.randn(4, 256), torch.randn(8, 256) / 16, torch.randn(512, 8) / 16

builder = transroad.GraphBuilder()
weight = builder.variable("0.weight", torch.float32, (512, 256))
update = builder.input("up", torch.float32, (512, 8)) @ builder.input(
    "down", torch.float32, (8, 256)
)
weight.assign(weight.read() + update)

with transroad.Session() as session:
    infer = session.add_graph(model, name="infer", example=((x,), {}))
    merge = session.add_graph(builder.finish(), name="merge")

    merge(up=up, down=down)

    with torch.no_grad():
        model[0].weight += up @ down
    torch.testing.assert_close(infer(x), model(x))
    print(merge.explain())
