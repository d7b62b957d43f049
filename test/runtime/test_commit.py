"""Between the first and the last write of a commit, nothing is done that could fail."""

import pytest
import torch

import transroad
from helpers.sessions import SIDE, integers, reader
from transroad.codegen.triton import interpreter
from transroad.runtime.devices.simulated import SimulatedDevice
from transroad.runtime.tensors.forms import Form
from transroad.runtime.variables.store import Store

NAMES = "abc"


@pytest.mark.parametrize("engine", ["triton", "native"])
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_it_allocates_compiles_and_records_nothing(engine, offset, monkeypatch):
    session = transroad.Session(engine=engine)
    session.add_graph(reader(**dict.fromkeys(NAMES, "FRACTAL_NZ")))
    assert all(variable.road for variable in session.variables.values())
    state = {name: integers(SIDE * SIDE + offset)[offset:].view(SIDE, SIDE) for name in NAMES}

    def forbid_all_else(*arguments, stock=Store.mark_written):
        stock(*arguments)
        for owner, name in ((Form, "empty"), (interpreter, "load"), (SimulatedDevice, "graph")):
            monkeypatch.delattr(owner, name)

    monkeypatch.setattr(Store, "mark_written", forbid_all_else)
    session.load_state_dict(state)
    monkeypatch.undo()
    torch.testing.assert_close(dict(session.state_dict()), state)
