"""No call has to wait while the store compiles a conversion."""

from threading import get_ident

import torch
from torch import nn

import transroad
from transroad.engine.native import NativeEngine


def test_nothing_is_compiled_while_the_lock_is_held(monkeypatch, tmp_path):
    session, stock, held = transroad.Session(), NativeEngine.compile_kernels, []

    def compile_kernels(engine, functions):
        turn = session._store.lock.turns.get(get_ident())
        held.append(turn is not None and turn.gate._is_owned())
        return stock(engine, functions)

    monkeypatch.setattr(NativeEngine, "compile_kernels", compile_kernels)
    model, x = nn.Sequential(nn.Linear(64, 80), nn.Linear(80, 96)), torch.randn(8, 64)
    graph = session.add_graph(model.eval())
    graph(x)
    weight = session.variables["0.weight"]
    assert weight.road
    weight[3:9].write(weight[10:16].read())
    model.load_state_dict(session.state_dict())

    model.append(nn.Linear(96, 112)).train()
    optimizer = torch.optim.Adam(model.parameters())
    step = session.add_train_step(model, lambda m, x: m(x).sum(), optimizer, accumulate=2)
    for _ in range(3):
        step(x), step(x)
        optimizer.load_state_dict(optimizer.state_dict())
        model[2].weight.data.mul_(0.5)
    session.save(tmp_path / "saved")
    session.close()
    assert len(held) > 8 and not any(held)
