"""Random PyTorch programs with views and mutation, against eager PyTorch.

A statement is kept if eager PyTorch takes it. Values are small integers, so results are exact.
"""

import random
from functools import partial

import hypothesis
import torch
from torch import nn

import transroad
from fuzzing.graphs import showing
from helpers import random_graphs
from transroad.support.utils.overlap import repeats_elements

SIZES = (1, 2, 3, 4, 4, 6, 17)
DTYPES = (*[torch.float32] * 4, torch.float64, torch.int64, torch.int32)
VIEWS = (
    "{x}.transpose({d}, {e})",
    "{x}.movedim({d}, {e})",
    "{x}[{n}:]",
    "{x}[..., :-1]",
    "{x}[::2]",
    "{x}[..., 1::2]",
    "{x}.select({d}, -1)",
    "{x}[{n}]",
    "{x}.unsqueeze({d})",
    "{x}.squeeze({d})",
    "{x}.view(-1)",
    "{x}.view(2, -1)",
    "{x}.reshape(-1, 2)",
    "{x}.flatten({d})",
    "{x}.diagonal({n})",
    "{x}.chunk(2, {d})[-1]",
    "{x}.unbind({d})[0]",
    "{x}.expand(2, *{x}.shape)",
    "{x}.unfold({d}, 2, 2)",
    "{x}.detach()",
    "{x}.contiguous()",
)
VALUES = (
    "{x}.clone()",
    "{x} + {y}",
    "{x} * {y}",
    "{x} - {n}",
    "{x} % 3",
    "torch.where({x} > {n}, {x}, {y})",
    "torch.maximum({x}, {y})",
    "{x}.sum({d})",
    "{x}.amax({d}, keepdim=True)",
    "{x}.cumsum({d})",
    "{x} @ {x}.transpose(-1, -2)",
    "torch.cat([{x}, {y}], {d})",
    "torch.stack([{x}, {x}], {d})",
    "{x}.flip({d})",
    "{x}.roll(1, {d})",
    "{x}.tril()",
    "{x}.long()",
    "{x}.float()",
    "{x}[[0, -1, 0]]",
    "torch.nn.functional.pad({x}, (1, {n}))",
    "torch.zeros_like({x})",
)
WRITES = (
    "{x}.add_({n} + 1)",
    "{x}.neg_()",
    "{x}.zero_()",
    "{x}.clamp_(-1, 2)",
    "{x}.relu_()",
    "{x}.mul_({x})",
    "{x}.add_({z})",
    "{x}.sub_({z}, alpha=2)",
    "{x}.copy_({z})",
    "{x}.copy_({x}.flip({d}))",
    "{x}.masked_fill_({y} > 0, {n})",
    "{x}[{n}] = 5",
    "{x}[..., 0] = {z}.sum()",
    "{x}[1:] = {x}[:-1].clone()",
    "{x}[torch.tensor([0])] += 2",
    "{x}[None][{x}[None] < 0] = {n}",
    "{x}.index_fill_({d}, torch.tensor([0]), 7)",
    "{x}.index_add_(0, torch.tensor([0, 0]), {x}[:2] + 1)",
)
LARGEST = 1 << 10


class Program:
    """`forward(self, x0, x1)`, of a module with the buffer `state`."""

    def __init__(self, seed, steps):
        self.random, self.seed = random.Random(seed), seed
        self.route = self.random.choice(["compile", "dynamic", "session"])
        self.shape = self.random.choices(SIZES, k=self.random.randint(1, 3))
        self.dtype, self.lines = self.random.choice(DTYPES), []
        for step in [f"{step}{half}" for step in steps for half in "ab"]:
            self.random.seed(f"{seed} {step}")
            for _ in range(5):
                if self._extend():
                    break
        names = list(self._values(self.lines))
        results = [*names[-1:], *self.random.choices(names, k=2)]
        body = ["x2 = self.state", *self.lines, f"return {', '.join(results)}"]
        self.text = "\n    ".join(["def forward(self, x0, x1):", *body])

    def tensors(self, number=0):
        """The inputs and the buffer. Only `torch.compile` takes inputs that overlap."""
        generator = torch.Generator().manual_seed(number)
        x, y, state = (
            torch.randint(-3, 4, shape, generator=generator).to(self.dtype)
            for shape in (self.shape, [*self.shape, 2], self.shape)
        )
        others = [y[..., 1], y[..., 0].mT.contiguous().mT if x.ndim > 1 else x, x[-1]]
        chosen = random.Random(self.seed).choice([y[..., 0].clone(), *others])
        is_shared = chosen.untyped_storage() is x.untyped_storage()
        return x, chosen.clone() if is_shared and self.route == "session" else chosen, state

    def module(self):
        exec(self.text, scope := {"torch": torch})
        module = type("Random", (nn.Module,), {"forward": scope["forward"]})()
        module.register_buffer("state", self.tensors()[2])
        return module

    def _values(self, lines):
        values = dict(zip(("x0", "x1", "x2"), self.tensors(), strict=True))
        exec("\n".join(lines), {"torch": torch}, values)
        return values

    def _extend(self):
        values, pick = self._values(self.lines), partial(random_graphs.pick, self.random)
        x, y = pick([*values, *list(values)[-2:]]), pick([*values])
        dims = range(max(values[x].ndim, 1))
        # What eager PyTorch gives is undefined if a write overlaps its source, or itself.
        is_shared = values[x].untyped_storage() is values[y].untyped_storage()
        holes = {"x": x, "y": y, "z": f"{y}.clone()" if is_shared else y}
        holes |= {"d": pick(dims), "e": pick(dims), "n": pick([0, 1, 1, 2])}
        table = pick([VIEWS, VALUES, VIEWS if repeats_elements(values[x]) else WRITES])
        line = f"x{len(values)} = " * (table is not WRITES) + pick(table).format(**holes)
        try:
            after = self._values([*self.lines, line]).values()
        except (IndexError, RuntimeError):
            return False
        if is_small := all(t.numel() < 5000 and (t.abs() < LARGEST).all() for t in after):
            self.lines.append(line)
        return is_small


def _sharing(tensors):
    storages = [x.untyped_storage() if x.numel() else object() for x in tensors]
    return [[x is storage for x in storages].index(True) for storage in storages]


def _trace(program, run, state, with_sharing):
    """All that a caller can see in two calls."""
    seen = []
    for _ in range(2):
        inputs = program.tensors()[:2]
        tensors = [*inputs, *run(*inputs)]
        seen += [*(x.clone() for x in (*tensors, state())), _sharing(tensors) * with_sharing]
    return seen


def _under(program, backend):
    torch.compiler.reset()
    module, dynamic = program.module(), program.route == "dynamic"
    run = torch.compile(module, backend=backend, dynamic=dynamic) if backend else module
    return _trace(program, run, lambda: module.state, program.route != "session")


def _agree(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0, equal_nan=True)


def _in_session(program):
    with transroad.Session() as session:
        graph = session.add_graph(program.module())
        return _trace(program, graph, session.variables["state"].read, False)


def _is_captured_rightly(program, expected):
    try:
        _agree(_under(program, "aot_eager"), expected)
    except Exception:
        return False
    return True


@torch.no_grad()
def check(seed, steps):
    program = Program(seed, steps)
    with showing(lambda: f"{program.route} on {program.dtype}{program.shape}:\n{program.text}"):
        expected, is_session = _under(program, None), program.route == "session"
        try:
            _agree(_in_session(program) if is_session else _under(program, "transroad"), expected)
        except Exception:
            if _is_captured_rightly(program, expected):
                raise
            hypothesis.reject()  # PyTorch hands every backend a wrong graph
