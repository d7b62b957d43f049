"""Traces a loss and its gradients as one graph.

Autograd itself runs during the trace, so custom functions and hooks on activations count as they do
in eager PyTorch.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn

from transroad.frontends.torch import internals, nodes
from transroad.frontends.torch.capture.aot import traced_function
from transroad.frontends.torch.capture.attention import differentiable_attention
from transroad.frontends.torch.capture.autocast import AutocastMarks, open_autocasts
from transroad.frontends.torch.tracing.calling import Export, arguments_of, as_export
from transroad.frontends.torch.tracing.context import MoreInputs, TraceContext
from transroad.frontends.torch.training.recomputing import (
    CheckpointMarks,
    marking_backward,
    recompute_checkpoints,
)
from transroad.frontends.torch.training.sparse import SparseLookups, as_rows
from transroad.support.errors import Error


class Joint:
    """`loss_fn(module, *args, **kwargs)`, and the gradients of the `trained` parameters."""

    def __init__(
        self, tracing: TraceContext, loss_fn: Callable[..., Any], trained: Collection[str]
    ):
        self._tracing = tracing
        self._loss_fn = loss_fn
        self._trained = trained
        self._gradients: dict[Any, list[Tensor]] = {}
        """One tensor for each, or two if it is sparse."""

    def export(self, axes: set[tuple[int, int]], strict: bool) -> Export:
        tracing = self._tracing
        state, batch = tracing.examples(), tracing.batch
        dynamic = {(len(state) + i, axis) for i, axis in axes if batch[i].shape[axis] > 1}
        gm = self._trace(internals.fakes_of([*state, *batch], dynamic))
        recompute_checkpoints(gm.graph, len(state))
        self._add_gradient_nodes(gm)
        return as_export(gm, arguments_of(tracing), tracing, strict)

    def _trace(self, fakes: Sequence[Tensor]) -> fx.GraphModule:
        module = self._tracing.module
        place = self._tracing.place

        def step(*tensors: Tensor) -> list[Any]:
            # CUDA's attention operators save, for their backward passes, what only those can read.
            attention = differentiable_attention() if place.type == "cuda" else nullcontext()
            # So do the recurrent layers of oneDNN and cuDNN, which also takes weights' addresses.
            is_recurrent = any(isinstance(x, nn.RNNBase) for x in module.modules())
            unrolled = internals.without_dnn_libraries() if is_recurrent else nullcontext()
            with internals.as_a_trace(), torch.enable_grad(), attention, unrolled:
                return self._run(tensors)

        try:
            return traced_function(step, fakes)
        except MoreInputs:
            raise
        except Error as error:  # fx has added its own node and all of its arguments to the text
            raise type(error)(error.message, where=error.where, hint=error.hint) from None
        except Exception as error:  # tracing runs the user's code, which may raise anything
            reason = str(error).strip().split("\n\n")[0]
            message = f"cannot trace the loss on this batch: {type(error).__name__}: {reason}"
            hint = (
                "check that loss_fn(model, *batch) works, and that it reads or branches on no "
                "tensor's value; if it must, keep your own loop, with the model under torch.compile"
            )
            raise Error(message, hint=hint) from error

    def _run(self, tensors: Sequence[Tensor]) -> list[Any]:
        tracing, inputs = self._tracing, list(tensors)
        leaves: dict[Any, Tensor] = {}
        for position, name in enumerate(tracing.variables):
            if name in self._trained:
                inputs[position] = leaves[name] = inputs[position].detach().requires_grad_()
        # Whatever else wants gradients gets them as results, as an encoder outside the step does.
        others, start = {}, len(tracing.variables)
        for position, tensor in enumerate((*tracing.lifted, *tracing.batch), start):
            if tensor.requires_grad:
                inputs[position] = others[id(tensor)] = inputs[position].detach().requires_grad_()
        sparse = SparseLookups(leaves)

        def loss(*args: Any, **kwargs: Any) -> Any:
            with sparse, AutocastMarks(open_autocasts()), CheckpointMarks():
                return self._loss_fn(tracing.module, *args, **kwargs)

        def differentiate(results: Any) -> None:
            _refuse_real_leaves(_loss_of(results), tracing)
            with marking_backward():
                self._gradients = _gradients(_loss_of(results), leaves | others, sparse)

        outputs = tracing.run(inputs, loss, differentiate, roots=[self._loss_fn])
        given = dict(enumerate(map(id, (*tracing.batch, *tracing.used))))
        tracing.differentiated = [at for at, key in given.items() if key in self._gradients]
        outputs += [self._gradients.pop(given[at])[0] for at in tracing.differentiated]
        outputs += [part for parts in self._gradients.values() for part in parts]
        return [x.detach() if isinstance(x, Tensor) else x for x in outputs]

    def _add_gradient_nodes(self, gm: fx.GraphModule) -> None:
        """Takes the gradients off the graph's results, and gives each to its variable."""
        graph = gm.graph
        mutated = nodes.mutated_inputs(gm.graph)
        inputs = graph.find_nodes(op="placeholder")
        variables = dict(zip(self._tracing.variables, inputs, strict=False))
        output = graph.output_node()
        results: Any = output.args[0]
        count = len(results) - sum(map(len, self._gradients.values()))
        given = iter(results[count:])
        output.args = (results[:count],)
        writes = graph.find_nodes(op="call_function", target=nodes.aten.copy_.default)
        with graph.inserting_before(next(iter(writes), output)):
            for name, parts in self._gradients.items():
                if variables[name] in mutated:
                    message = f"the model writes to the parameter {name!r}, which is being trained"
                    raise Error(message, hint="write to it between steps")
                gradient = (next(given) for _ in parts)
                graph.call_function(nodes.gradient, (variables[name], *gradient))


def _refuse_real_leaves(loss: Tensor, tracing: TraceContext) -> None:
    """Refuses a real parameter that a custom function has taken from a list or a closure."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            tracing.originals.refuse(getattr(node, "variable", None))
            waiting += [earlier for earlier, _ in node.next_functions]


def _loss_of(results: object) -> Tensor:
    loss = results[0] if isinstance(results, tuple | list) and results else results
    hint = "return a scalar, such as loss.mean(), or a tuple that starts with one"
    if not isinstance(loss, Tensor) or not loss.is_floating_point() or loss.numel() != 1:
        found = (
            f"{loss.dtype}{list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        )
        raise Error(f"loss_fn gives {found}, which is no loss", hint=hint)
    if not loss.requires_grad:
        hint = "compute it with the model that loss_fn is given, not with one from outside"
        raise Error("the loss depends on no parameter that the optimizer trains", hint=hint)
    return loss


def _gradients(
    loss: Tensor, leaves: Mapping[Any, Tensor], sparse: SparseLookups
) -> dict[Any, list[Tensor]]:
    """A tensor for each parameter that the loss depends on, or rows and their ids."""
    looked_up = [lookup.found for lookups in sparse.lookups.values() for lookup in lookups]
    found = iter(torch.autograd.grad(loss, [*leaves.values(), *looked_up], allow_unused=True))
    gradients = {name: [] if x is None else [x] for name, x in zip(leaves, found, strict=False)}
    for name, lookups in sparse.lookups.items():
        rows = as_rows(lookups, [next(found) for _ in lookups])
        dense = gradients[name]
        if rows and dense:
            values, ids = rows
            gradients[name] = [dense[0].index_add(0, ids, values)]
        elif rows:
            gradients[name] = rows
    return {name: parts for name, parts in gradients.items() if parts}
