"""A `torch.compile` backend made of just the front end and the evaluator."""

from functools import partial

import torch
from xdsl.dialects import func

from transroad.dialects.verify import verify
from transroad.engine.evaluators.tasks import evaluate
from transroad.frontends.torch.capture.aot import capture
from transroad.frontends.torch.importing.importer import import_graph


class Evaluating:
    """Keeps what it imported in `graphs`."""

    def __init__(self, strict=False):
        self.strict, self.graphs = strict, []

    def __call__(self, gm, example_inputs):
        return capture(gm, example_inputs, self._link)

    def compile(self, function, **options):
        torch.compiler.reset()
        return torch.compile(function, backend=self, **options)

    @property
    def fallbacks(self):
        return {fallback.operator for graph in self.graphs for fallback in graph.fallbacks}

    def _link(self, gm, fake_inputs, is_backward):
        imported = import_graph(gm, strict=self.strict and not is_backward)
        verify(imported.module)
        self.graphs.append(imported)
        names = [op.sym_name.data for op in imported.module.ops if isinstance(op, func.FuncOp)]
        run = partial(evaluate, imported.module, variables={}, place=imported.device)
        return imported.link({name: partial(run, name) for name in names})
