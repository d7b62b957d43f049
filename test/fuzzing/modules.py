"""Modules made of Python's idioms, as a graph or a training step, against an eager twin.

Each call does all that the twin's does, or is refused and does nothing.
"""

import inspect
import random
from collections import Counter
from copy import deepcopy

import torch
from torch import nn

import transroad
from fuzzing.graphs import showing
from fuzzing.idioms import MAY_BE_REFUSED, MUST_WORK, WIDTH
from fuzzing.twins import OPTIMIZERS, EagerStep, assert_same, draw_engine, generator_of

ROWS = [4, 4, 4, 4], [4, 4, 4, 4], [4, 4, 6, 3, 4], [3, 5, 5, 4]
"""Of each call. A second size costs a build."""


class Model(nn.Module):
    """Calls its parts in `order`, where one may come twice."""

    def __init__(self, idioms, order):
        super().__init__()
        self.parts, self.order = nn.ModuleList(idiom() for idiom in idioms), order

    def forward(self, x, arguments):
        for index in self.order:
            x = self.parts[index](x, *arguments[index]).tanh() + 0.5 * x
        return x


def loss_fn(model, x, arguments):
    return (model(x, arguments) - 1).square().mean() + sum(x.penalty() for x in model.parts)


class Side:
    """A module, and the arguments that its caller keeps."""

    def __init__(self, seed, idioms, order, is_training):
        torch.manual_seed(seed)
        self.model = Model(idioms, order).train(is_training)
        self.arguments = [part.arguments() for part in self.model.parts]

    def attributes(self, kind):
        return [{x: getattr(part, x) for x in getattr(part, kind)} for part in self.model.parts]


class AsGraph:
    def __init__(self, rng, ours, twin, log):
        self.rng, self.ours, self.twin, self.log = rng, ours, twin, log
        self.first_state = deepcopy(ours.model.state_dict())
        self.eager = torch.no_grad()(twin.model)

    def add(self, session):
        self.log("call = session.add_graph(model)")
        return session.add_graph(self.ours.model)

    def between_calls(self, session):
        if self.rng.random() < 0.3:
            self.log("session.load_state_dict(other_weights)")
            state = self.twin.model.state_dict()
            state = {name: (x * 0.7 + 0.1).to(x.dtype) for name, x in state.items()}
            session.load_state_dict(state)
            self.twin.model.load_state_dict(state)

    def compare_module(self):
        assert_same(self.ours.model.state_dict(), self.first_state, "the module's own state")


class AsStep:
    def __init__(self, rng, ours, twin, log):
        self.rng, self.ours, self.twin, self.log = rng, ours, twin, log
        self.kind = rng.choice([*OPTIMIZERS])
        self.eager = EagerStep(twin.model, loss_fn, OPTIMIZERS[self.kind](twin.model.parameters()))

    def add(self, session):
        self.log(f"call = session.add_train_step(model, loss_fn, {self.kind})")
        model = self.ours.model
        return session.add_train_step(model, loss_fn, OPTIMIZERS[self.kind](model.parameters()))

    def between_calls(self, session):
        _change("change_module", self)
        if self.rng.random() < 0.3:  # not each time, since reading brings the module up to date
            self.log("model.state_dict()")
            self.compare_module()

    def compare_module(self):
        ours, twin = self.ours, self.twin
        assert_same(ours.model.state_dict(), twin.model.state_dict(), "the module's state")
        assert_same(ours.attributes("carried"), twin.attributes("carried"), "its attributes")


def _change(method, route):
    if route.rng.random() < 0.4:
        number = route.rng.choice([0.5, 0.75, 1.5])
        route.log(f"for part in model.parts: part.{method}({number})")
        for part in (*route.ours.model.parts, *route.twin.model.parts):
            getattr(part, method)(number)


def _compare_effects(route):
    ours, twin = route.ours, route.twin
    assert_same(ours.arguments, twin.arguments, "the arguments")
    assert_same(ours.attributes("collected"), twin.attributes("collected"), "what is collected")


def _compare_call(route, session, given, x):
    assert_same(given, x, "the input")
    assert_same(session.state_dict(), route.twin.model.state_dict(), "the variables")
    _compare_effects(route)


def _run(route, session, rng):
    call, data = route.add(session), generator_of(rng)
    for rows in rng.choice(ROWS):
        route.log(f"call(randn({rows}, {WIDTH}), arguments)")
        x = torch.randn(rows, WIDTH, generator=data)
        try:
            result = call(given := x.clone(), route.ours.arguments)
        except transroad.Error:
            route.log("# refused, so nothing may have changed")
            _compare_call(route, session, given, x)
            raise
        assert_same(result, route.eager(x, route.twin.arguments), "the result")
        _compare_call(route, session, given, x)
        _change("change_outside", route)
        route.between_calls(session)


def _draw_idioms(rng):
    """Few may be refused, since one refusal hides what the others would do."""
    doubtful = rng.choices(MAY_BE_REFUSED, k=rng.choice([0, 1, 1, 1, 2]))
    idioms = doubtful + rng.choices(MUST_WORK, k=rng.randint(0 if doubtful else 1, 2))
    return rng.sample(idioms, len(idioms))


def check(seed, idioms=None):
    """Counts how it ended. `idioms` take the place of those that would be drawn."""
    rng = random.Random(seed)
    drawn, engine, is_training = _draw_idioms(rng), draw_engine(rng), rng.random() < 0.7
    idioms = idioms or drawn
    order = [*range(len(idioms)), *[rng.randrange(len(idioms))] * (rng.random() < 0.15)]
    names = ", ".join(x.__name__ for x in idioms)
    lines = [
        *map(inspect.getsource, dict.fromkeys(idioms)),
        f"# fuzzing.modules.check({seed})",
        f"model = Model([{names}], {order}).train({is_training})",
        f"session = Session({engine=})",
    ]
    ours, twin = (Side(seed, idioms, order, is_training) for _ in range(2))
    route, outcome = rng.choice([AsGraph, AsStep])(rng, ours, twin, lines.append), "followed"
    with showing(lambda: "\n".join(lines)):
        with transroad.Session(engine=engine) as session:
            try:
                _run(route, session, rng)
            except transroad.Error:
                if not (doubtful := {x.__name__ for x in idioms if x in MAY_BE_REFUSED}):
                    raise
                outcome = f"refused {doubtful.pop() if len(doubtful) == 1 else 'one of two'}"
        lines.append("session.close()")
        route.compare_module()
        _compare_effects(route)
        lines.append("model(x, arguments)")
        result = ours.model(torch.ones(4, WIDTH), ours.arguments)
        assert type(result) is torch.Tensor, "tracing has left a fake tensor in the module"
    return Counter([outcome])
