"""Quantized Sessions that are written, trained and saved, against fresh ones and against eager."""

import copy
import random
from collections import Counter
from tempfile import TemporaryDirectory

import torch
from torch import nn

import transroad
from transroad.runtime import SelectedRows

WIDTHS = (3, 17, 32, 40, 64, 70, 96, 128)
PRECISIONS = ("int8", "int4", "fp8")


class Transposed(nn.Module):
    """Its weight is `[inputs, outputs]`, as GPT-2's are."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)

    def forward(self, x):
        return x @ self.weight


class OnTheLeft(nn.Linear):
    def forward(self, x):
        return (self.weight @ x.mT).mT + self.bias


class Halves(nn.Linear):
    """It multiplies by slices of its weight, as `nn.MultiheadAttention` does."""

    def forward(self, x):
        return torch.cat([x @ half.T for half in self.weight.chunk(2)], -1) + self.bias


class Convolution(nn.Conv1d):
    def __init__(self, inputs, outputs):
        groups = 2 if inputs % 2 == outputs % 2 == 0 and inputs > 64 else 1
        super().__init__(inputs, outputs, 3, padding=1, groups=groups)

    def forward(self, x):
        return super().forward(x.mT).mT


class Network(nn.Module):
    def __init__(self, chance):
        super().__init__()
        words, *widths = chance.choices(WIDTHS, k=chance.randint(2, 4))
        self.table = nn.Embedding(words, widths[0])
        kinds = nn.Linear, Transposed, OnTheLeft, Halves, Convolution
        pairs = zip(widths, [*widths[1:], widths[0]], strict=True)
        self.layers = nn.ModuleList(chance.choice(kinds)(*pair) for pair in pairs)
        self.head = nn.Linear(widths[0], words, bias=False)
        if chance.random() < 0.5:
            self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x)


def _write(chance, session, name):
    """Gives what it did."""
    variable = session.variables[name]
    value, count = torch.randn(variable.shape) * variable.read().std(), variable.shape[0]
    start, kind = chance.randrange(count), chance.choice(["whole", "rows", "selected", "load"])
    if kind == "whole":
        variable.write(value)
    elif kind == "rows":
        rows = slice(start, chance.randint(start, count))
        variable[rows].write(value[rows])
    elif kind == "selected":
        ids = chance.sample(range(count), chance.randint(1, 3))
        variable.write(SelectedRows(ids, value[ids], count))
    else:
        session.load_state_dict({name: value}, strict=False)
    return kind


def check(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    model, met = Network(chance), Counter()
    names = [name for name, x in model.named_parameters() if x.ndim > 1]
    precision = chance.choice(PRECISIONS)
    if chance.random() < 0.6:
        precision = {"*": precision, chance.choice(names): chance.choice([None, *PRECISIONS])}
    options = {"precision": precision, "keep_master": chance.random() < 0.6}
    options["variable_fusion"] = chance.random() < 0.85
    ids = torch.randint(model.table.num_embeddings, (chance.randint(1, 3), chance.randint(1, 9)))
    pristine, session = copy.deepcopy(model), transroad.Session(**options)
    graph, step = session.add_graph(model.eval()), None
    graph(ids)
    if options["keep_master"] and chance.random() < 0.4:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        step = session.add_train_step(model.train(), lambda f, x: f(x).square().mean(), optimizer)
        step(ids)
        graph(ids)
    builds = graph.explain().builds
    for _ in range(chance.randint(1, 4)):
        met[_write(chance, session, chance.choice(names))] += 1
        if step:
            expected = graph(ids).square().mean()
            torch.testing.assert_close(step(ids), expected, rtol=0.02, atol=1e-4)
            met["step"] += 1
    found = graph(ids)
    assert graph.explain().builds == builds

    pristine.load_state_dict(session.state_dict())
    fresh = transroad.Session(**options).add_graph(pristine)
    # A step may have given the floats other roads, whose sums round otherwise.
    _assert_near(found, fresh(ids), 0.01 if step else 0)
    with TemporaryDirectory() as folder:
        session.save(f"{folder}/model")
        loaded = transroad.load(f"{folder}/model", keep_master=False)
    _assert_near(loaded.graphs[graph.name](ids)[0], found, 0.01)
    pristine.load_state_dict(loaded.state_dict())  # dequantized
    _assert_near(found, pristine(ids).detach(), 0.04)
    return met


def _assert_near(found, expected, tolerance):
    assert (found - expected).norm() <= tolerance * expected.norm()
