"""Two graphs on one variable: one learns a linear map, and the other sees each step at once."""

import torch

import transroad

FEATURES, TARGETS = 32, 16


def start() -> tuple:
    builder = transroad.GraphBuilder()
    batch = builder.symbol("batch", typical=64)
    weight = builder.variable("weight", torch.float32, (FEATURES, TARGETS))
    return builder, batch, weight, builder.input("x", torch.float32, (batch, FEATURES))


builder, batch, weight, x = start()
predict = builder.finish(y=x @ weight.read())

builder, batch, weight, x = start()
error = x @ weight.read() - builder.input("y", torch.float32, (batch, TARGETS))
weight.assign(weight.read() - 0.5 * (x.T @ error) / batch)
learn = builder.finish()

truth = torch.randn(FEATURES, TARGETS)
with transroad.Session() as session:
    predict, learn = session.add_graph(predict), session.add_graph(learn)
    for _ in range(60):
        samples = torch.randn(256, FEATURES)
        learn(samples, samples @ truth)

    unseen = torch.randn(5, FEATURES)
    torch.testing.assert_close(predict(unseen)["y"], unseen @ truth, atol=1e-3, rtol=0)
    print("Learnt in", session.variables["weight"].version, "writes")
