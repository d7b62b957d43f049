"""Whatever is added, run, written and removed, a Session agrees with plain tensors."""

import random

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.testing import assert_close

import transroad
from helpers.sessions import SIDE, integers
from transroad.dialects import ge
from transroad.support.layout import Tiling

NAMES = "a", "b", "c"
LAYOUTS = "FRACTAL_NZ", "FRACTAL_ZZ", Tiling.of_order([1, 0])

seeds, names = st.integers(0, 2**16), st.sampled_from(NAMES)


class Program:
    """Random statements, each both as `ge` ops and as a function of plain tensors.

    All values are small integers, so every order of summation gives the same bits.
    """

    def __init__(self, seed):
        self.random, self.builder = random.Random(seed), transroad.GraphBuilder()
        self.x = self.builder.input("x", torch.float32, (SIDE, SIDE))
        self.outputs, self.written = [], set()
        kinds = [self.multiply] * 3 + [self.update, self.swap, self.move_rows]
        self.statements = [self.random.choice(kinds)() for _ in range(self.random.randint(1, 3))]
        self.module = self.builder.finish(*self.outputs)

    def __call__(self, state, x):
        results = [statement(state, x) for statement in self.statements]
        return tuple(result for result in results if result is not None)

    def variable(self, is_written=False):
        name = self.random.choice(NAMES)
        self.written |= {name} if is_written else set()
        return name, self.builder.variable(name, torch.float32, (SIDE, SIDE))

    def operand(self):
        name, ref = self.variable()
        value, layout = ref.read(), self.random.choice(LAYOUTS)
        form = self.random.choice(
            [
                lambda w: w,
                lambda w: w.T,
                lambda w: abs(w) - 1,
                lambda w: w.reshape((SIDE // 2, 2 * SIDE)).T.reshape((SIDE, SIDE)),
            ]
        )
        if self.random.random() < 0.3:
            value = value.cast(torch.bfloat16)
        return form(value).transdata(layout).cast(torch.float32), lambda state: form(state[name])

    def multiply(self):
        value, plain = self.operand()
        self.outputs.append(self.x @ value)
        return lambda state, x: x @ plain(state)

    def update(self):
        (name, ref), (value, plain) = self.variable(True), self.operand()
        ref.assign((value + self.x).map(ge.RemOp, 4))
        return lambda state, x: state.update({name: (plain(state) + x).fmod(4)})

    def swap(self):
        (a, first), (b, second) = self.variable(True), self.variable(True)
        old, other = first.read(), second.read()
        first.assign(other)
        second.assign(old.T)
        return lambda state, x: state.update({a: state[b], b: state[a].T})

    def move_rows(self):
        (a, to), (b, source) = self.variable(True), self.variable()
        count = self.random.randint(1, SIDE)
        i, j = (self.random.randint(0, SIDE - count) for _ in range(2))
        to[i : i + count].assign(source[j : j + count].read())
        return lambda state, x: state.update({a: with_rows(state[a], i, state[b][j : j + count])})


def with_rows(tensor, start, rows):
    return tensor.slice_scatter(rows, 0, start, start + len(rows))


class Sessions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.sessions = transroad.Session(), transroad.Session(variable_fusion=False)
        self.state = {name: integers() for name in NAMES}
        self.versions = dict.fromkeys(NAMES, 1)
        self.programs = {}
        builder = transroad.GraphBuilder()
        for name in NAMES:
            builder.variable(name, torch.float32, (SIDE, SIDE))
        module = builder.finish()
        for session in self.sessions:
            session.remove_graph(session.add_graph(module))
            session.load_state_dict(self.state)

    @initialize(seed=seeds)
    def start(self, seed):
        self.add(seed)

    @rule(seed=seeds)
    def add(self, seed):
        program = Program(seed)
        (name,) = {session.add_graph(program.module).name for session in self.sessions}
        self.programs[name] = program
        self.run_all()

    @rule()
    def run_all(self):
        for name, program in self.programs.items():
            expected = program(self.state, x := integers())
            for session in self.sessions:
                assert_close(tuple(session.graphs[name](x)), expected, rtol=0, atol=0)
            for written in program.written:
                self.versions[written] += 1

    @precondition(lambda self: self.programs)
    @rule(number=seeds)
    def remove(self, number):
        del self.programs[name := list(self.programs)[number % len(self.programs)]]
        for session in self.sessions:
            session.remove_graph(name)

    @rule(name=names)
    def write(self, name):
        self.state[name] = integers()
        self.versions[name] += 1
        for session in self.sessions:
            session.variables[name].write(self.state[name])

    @rule(name=names, ends=st.tuples(*[st.integers(0, SIDE)] * 2).map(sorted))
    def write_rows(self, name, ends):
        rows = integers(ends[1] - ends[0], SIDE)
        self.state[name] = with_rows(self.state[name], ends[0], rows)
        self.versions[name] += 1
        for session in self.sessions:
            session.variables[name][slice(*ends)].write(rows)
            assert torch.equal(
                session.variables[name][ends[0] :].read(), self.state[name][ends[0] :]
            )

    @invariant()
    def variables_agree(self):
        for session in self.sessions:
            assert_close(session.state_dict(), self.state, rtol=0, atol=0)
            assert {name: x.version for name, x in session.variables.items()} == self.versions
        assert self.sessions[1].variable_bytes == sum(x.nbytes for x in self.state.values())

    def teardown(self):
        self.run_all()
        for session in self.sessions:
            session.close()


TestSessions = Sessions.TestCase
TestSessions.settings = settings(
    max_examples=5, stateful_step_count=10, derandomize=True, deadline=None, database=None
)
