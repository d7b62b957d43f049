"""Two fine-tunes side by side. They have one frozen encoder, which is stored once."""

import torch
from torch import nn

import transroad

encoder = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
models = {task: nn.Sequential(encoder, nn.Linear(128, 16)) for task in ("topic", "tone")}
x = torch.randn(4, 128)

with transroad.Session() as session:
    for task, model in models.items():
        graph = session.add_graph(model, name=task, prefix=f"{task}.")
        torch.testing.assert_close(graph(x), model(x))
        print(f"With {task}: {session.variable_bytes:,} bytes")

    # A prefix also picks one model's weights out of the Session.
    models["tone"].load_state_dict(session.state_dict("topic."))
    session.load_state_dict(models["tone"].state_dict(), prefix="tone.")
    torch.testing.assert_close(session.graphs["tone"](x), session.graphs["topic"](x))
