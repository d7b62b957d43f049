"""What traced code does to Python's state is followed, or refused with its line."""

import contextvars
import functools
import gc
import itertools
import random
import threading
import weakref
from collections import UserDict, defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import transroad
from helpers.sessions import Model

SCALE = 1.0


@pytest.fixture
def session():
    with transroad.Session(engine="reference") as session:
        yield session


def step_of(session, loss, model=None):
    model = model or Model(None)
    return session.add_train_step(model, loss, torch.optim.SGD(model.parameters(), lr=0))


def test_numbers_and_tensors_that_a_loss_reads_count_at_once(session, monkeypatch):
    def loss(model, x):
        factors = SCALE * weight * settings.alpha * table["beta"] * float(array[0]) * tensor
        return (model.fc.bias * 0).sum() + x * factors * getattr(model, "gain", 1)

    weight, settings, table = 1, SimpleNamespace(alpha=1, steps=0), {"beta": 1}
    array, tensor, model = np.ones(1), torch.ones(()), Model(None)
    step, x = step_of(session, loss, model), torch.ones(())
    changes = [
        lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda: setattr(settings, "alpha", 2),
        lambda: table.update(beta=2),
        lambda: array.fill(2),
        lambda: tensor.fill_(2),
        lambda: setattr(model, "gain", 2),
    ]
    for power, change in enumerate(changes):
        assert step(x) == 2**power
        change()
    weight = 2
    assert step(x) == 2**7
    builds, tensor = step.explain().builds, tensor * 2
    settings.steps += 1
    assert step(x) == 2**8 and step.explain().builds == builds


class Recorder:
    def __init__(self):
        self.seen = []

    def __call__(self, module, inputs, y):
        self.seen.append(y.detach())


class Table(dict):
    pass


def holders():
    """Each with how a loss reads a number from it, and how that is doubled."""
    schedule = torch.optim.lr_scheduler.ExponentialLR(torch.optim.SGD([torch.ones(1)], lr=1), 2)
    teacher, box, table, key = nn.Identity(), Recorder(), Table(), "gain"
    variable, proxy = contextvars.ContextVar("gain", default=1), weakref.proxy(box)
    box.gain = table.own = 1
    return {
        "schedule": (lambda: schedule.get_last_lr()[0], schedule.step),
        "mode": (lambda: 2 - teacher.training, teacher.eval),
        "computed name": (lambda: getattr(box, f"{key}"), lambda: vars(box).update(gain=2)),
        "proxy": (lambda: proxy.gain, lambda: vars(box).update(gain=2)),
        "subclass": (lambda: table.own, lambda: vars(table).update(own=2)),
        "context": (lambda: variable.get(), lambda: variable.set(2)),
    }


@pytest.mark.parametrize("name", holders())
@pytest.mark.filterwarnings("ignore:Detected call")
def test_a_number_is_found_wherever_it_is_kept(session, name):
    read, double = holders()[name]
    step = step_of(session, lambda model, x: (model.fc.bias * 0).sum() + x * read())
    assert step(torch.ones(())) == 1
    double()
    assert step(torch.ones(())) == 2


def test_what_the_loss_does_not_read_costs_no_build(session):
    def loss(model, x):
        recent.append(x.sum())
        return model.fc(x).sum() * settings["weight"] * trainer.gain / x.size(0)

    settings, trainer, recent = {"weight": 2}, SimpleNamespace(gain=1, size=0), deque(maxlen=2)
    step = step_of(session, loss)
    for settings["step"] in range(4):
        trainer.size += 1
        step(torch.ones(8) * trainer.size)
    assert step.explain().builds == 1 and list(recent) == [24, 32]


def test_a_hook_gets_the_users_own_layer(session):
    model, found = Model(lambda self, x: self.fc(x)), {}
    model.fc.register_forward_hook(lambda layer, inputs, y: found.update({layer: y}))
    assert_close(session.add_graph(model)(torch.ones(8)), found[model.fc])


def test_a_graph_sees_what_a_step_keeps_in_an_attribute(session):
    def function(self, x):
        if self.training:
            self.mean = (self.mean + x) / 2
        return (self.fc.bias * 0).sum() + self.mean

    (model := Model(function)).mean = torch.zeros(())
    step, graph = step_of(session, lambda m, x: m(x), model), session.add_graph(model.eval())
    for _ in range(2):
        assert step(x := torch.ones(())) == graph(x) > 0


def test_what_the_garbage_collector_runs_costs_no_build(session):
    def count(phase, info):
        counts["runs"] += 1

    def loss(model, x):
        gc.collect(0)
        return model.fc(x).sum()

    counts = {"runs": 0}
    step = step_of(session, loss)
    gc.callbacks.append(count)
    try:
        for _ in range(3):
            step(torch.ones(8)), gc.collect(0)
    finally:
        gc.callbacks.remove(count)
    assert step.explain().builds == 1


def test_assigning_to_a_buffer_costs_no_build(session):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    graph = session.add_graph(Counting())
    assert [graph(torch.ones(())) for _ in range(3)] == [1, 2, 3]
    assert graph.explain().builds == 1


def collecting(store, module, inputs, y):
    store.append(y.detach())


@pytest.mark.parametrize("kind", ["closure", "partial", "object", "keyed"])
@pytest.mark.parametrize("is_step", [False, True])
def test_a_hook_collects_on_each_call_with_no_new_build(session, kind, is_step):
    recorder, keyed = Recorder(), defaultdict(list)
    seen = keyed["fc"] if kind == "keyed" else recorder.seen
    hooks = {
        "closure": lambda module, inputs, y: seen.append(y.detach()),
        "partial": functools.partial(collecting, seen),
        "object": recorder,
        "keyed": lambda module, inputs, y: keyed["fc"].append(y.detach()),
    }
    model, inputs = Model(lambda self, x: self.fc(x).sum()), torch.randn(3, 8)
    expected = [*model.fc(inputs).detach()]
    model.fc.register_forward_hook(hooks[kind])
    graph = step_of(session, lambda m, x: m(x), model) if is_step else session.add_graph(model)
    for x in inputs:
        graph(x)
    assert_close(seen, expected)
    assert graph.explain().builds == 1


def test_a_hook_that_closes_over_its_module_feeds_the_graphs_copy(session):
    model = Model(lambda self, x: (self.fc(x), self.found["y"] * 2)[1])
    model.found = {}
    model.fc.register_forward_hook(lambda module, inputs, y: model.found.update(y=y))
    graph = session.add_graph(model)
    for x in torch.randn(3, 8):
        assert_close(graph(x), model(x))


def test_what_a_layer_keeps_only_for_its_user_reaches_the_module(session):
    def function(self, x):
        self.weights = x.softmax(0)
        return self.weights * 2

    graph = session.add_graph(model := Model(function))
    for x in torch.randn(3, 8):
        graph(x)
        assert_close(model.weights, x.softmax(0))


def test_a_batch_that_the_loss_takes_apart(session):
    class Batch(UserDict):
        def __getattr__(self, name):
            return self.data[name] if name == "x" else object.__getattribute__(self, name)

    step = step_of(session, lambda model, batch: model.fc(batch.x).sum() * batch.pop("y"))
    for y in torch.arange(2.0):
        batch = Batch(x=torch.ones(8), y=y)
        assert bool(step(batch)) == bool(y) and list(batch) == ["x"]


@pytest.mark.parametrize("source", [random, np.random])
def test_pythons_random_numbers_are_drawn_on_each_call(session, source):
    graph = session.add_graph(model := Model(lambda _, x: x * source.random()))
    source.seed(0)
    ours = [graph(torch.ones(())) for _ in range(3)]
    source.seed(0)
    assert_close(ours, [model(torch.ones(())) for _ in range(3)])


def test_a_number_that_changes_on_each_call_is_named(session):
    def function(self, x):
        self.calls += 1
        return x * self.calls

    (model := Model(function)).calls = 0
    graph = session.add_graph(model)
    with pytest.warns(RuntimeWarning, match="it reads 'calls', which keeps changing"):
        assert [graph(torch.ones(())) for _ in range(9)] == [*range(1, 10)]
    with pytest.raises(transroad.Error, match=r"py:\d+: cannot save .* changes 'calls'"):
        session.save("never")


def test_no_traced_tensor_stays_in_a_cache(session):
    ramp = functools.cache(lambda n: torch.arange(float(n)))
    session.add_graph(Model(lambda _, x: x * ramp(len(x))))(torch.ones(3))
    assert ramp(3).tolist() == [0, 1, 2]


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _, x: (torch.manual_seed(0), x)[1], r"py:\d+: the model calls torch's manual_seed"),
        (lambda _, x: torch.randn(8, generator=torch.Generator().manual_seed(0)), "a generator"),
        (lambda _, x: x * np.random.default_rng().random(), "the system's randomness"),
        (lambda _, x: x * next(COUNTER), "uses 'COUNTER', whose state"),
        (lambda self, x: setattr(self, "extra", nn.ReLU()), "a new parameter or layer"),
    ],
)
def test_refusals_change_nothing(session, function, message):
    graph, seed = session.add_graph(Model(function)), torch.get_rng_state()
    with pytest.raises(transroad.Error, match=message):
        graph(torch.ones(8))
    assert torch.equal(torch.get_rng_state(), seed)


def test_a_changed_module_is_another_one(session):
    session.add_graph(model := nn.Linear(2, 2))
    session.variables["bias"].write(torch.ones(2))
    model.weight.detach().numpy().fill(3)
    with pytest.raises(transroad.Error, match="or one that has changed, for the variable 'weight'"):
        session.add_graph(model)
    assert session.add_graph(model, prefix="new.")(torch.ones(2)).tolist() == [7, 7]


def test_eval_is_followed_unless_there_is_a_graph_for_it(session):
    model, x = nn.Dropout(), torch.ones(99)
    graph = session.add_graph(model)
    assert not graph(x).all()
    model.eval()
    assert graph(x).all()
    assert session.add_graph(model)(x).all() and not graph(x).all()


def test_a_failed_symbolic_trace_says_why_once(session):
    graph = session.add_graph(Model(lambda _, x: x * {2: 1, 3: 2, 4: 3}[x.shape[0]]))
    with pytest.warns(RuntimeWarning, match="each shape gets a build.*unhashable") as caught:
        assert [graph(torch.ones(n))[0] for n in (2, 3, 4)] == [1, 2, 3]
    assert len(caught) == 1


def test_threads_trace_one_at_a_time():
    def flags():
        backends = torch.backends
        return backends.mkldnn.enabled, backends.cudnn.enabled, torch.compiler.is_compiling()

    before, answers = flags(), []
    graphs = [transroad.Session(engine="reference").add_graph(nn.ReLU()) for _ in range(3)]
    threads = [
        threading.Thread(target=lambda g=g: answers.append(g(torch.ones(2)))) for g in graphs
    ]
    [x.start() for x in threads], [x.join() for x in threads]
    assert len(answers) == 3 and flags() == before


def test_gradients_and_tangents_are_never_dropped(session):
    graph, x = session.add_graph(Model(lambda _, x, y: (x * 2, y.add_(x)))), torch.ones(2)
    for result in graph(x.requires_grad_(), torch.ones(2)):
        with pytest.raises(transroad.Error, match="no gradient passes through the graph"):
            (result + x).sum().backward()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), x.detach())
        with pytest.raises(transroad.Error, match="tangent"):
            graph(dual, torch.ones(2))
        compiled = torch.compile(lambda x: x * 2, backend="transroad")
        assert forward_ad.unpack_dual(compiled(dual)).tangent.tolist() == [2, 2]


def freed():
    (x := torch.ones(9)).untyped_storage().resize_(0)
    return x


def shrunk():
    (x := torch.ones(18)[9:]).untyped_storage().resize_(40)
    return x


@pytest.mark.parametrize("engine", ["native", "reference"])
def test_a_tensor_without_memory_reaches_no_kernel(engine):
    session = transroad.Session(engine=engine)
    graph = session.add_graph(Model(lambda self, x: x + self.b, b=torch.ones(9)))
    assert graph(torch._efficientzerotensor(9)).eq(1).all()
    fake = torch._subclasses.FakeTensorMode().from_tensor(torch.ones(9))
    for use in (
        graph,
        session.variables["b"].write,
        lambda x: session.add_graph(Model(None, c=x), prefix="c"),
    ):
        for x in (freed(), shrunk(), fake):
            with pytest.raises(transroad.Error, match="has no memory"):
                use(x)
    with pytest.raises(transroad.Error, match="has no memory"):
        torch.vmap(graph)(torch.ones(2, 9))
