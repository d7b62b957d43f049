"""Traces a loss and its gradients as one graph.

Autograd itself runs during the trace, so custom functions and hooks on activations count as they do
in eager PyTorch. A checkpoint recomputes nothing.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from transroad.frontends.torch import internals, nodes
from transroad.frontends.torch.autocast import AutocastMarks, open_autocasts
from transroad.frontends.torch.calling import Argument, Export, as_export
from transroad.frontends.torch.capture import functional
from transroad.frontends.torch.internals import pytree
from transroad.frontends.torch.originals import Originals
from transroad.frontends.torch.snapshot import unchanged
from transroad.frontends.torch.training.sparse import SparseLookups, as_rows
from transroad.frontends.torch.watching import Watch
from transroad.support.errors import Error


class Joint:
    """`loss_fn(module, *args, **kwargs)`, and the gradients of the `trained` parameters."""

    def __init__(
        self,
        module: nn.Module,
        loss_fn: Callable[..., Any],
        trained: Collection[str],
        call: tuple[Any, Any],
    ):
        self._module, self._loss_fn, self._trained = module, loss_fn, trained
        self._state = {**dict(module.named_parameters()), **dict(module.named_buffers())}
        self._leaves, self._structure = pytree.tree_flatten(call)
        self._out_spec: Any = None
        self._watch = Watch(is_export=False)
        self._counts: dict[str, int] = {}
        """How many results each gradient takes: two if it is sparse."""

    def export(
        self, axes: set[tuple[int, int]], place: torch.device, originals: Originals, strict: bool
    ) -> Export:
        tensors, count = [x for x in self._leaves if isinstance(x, Tensor)], len(self._state)
        arguments = [Argument(variable=name) for name in self._state]
        arguments += [Argument(position=position) for position in range(len(tensors))]
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(place.type, enabled=False),
        ):
            inputs = [*self._state.values(), *tensors]
            dynamic = {(count + i, axis) for i, axis in axes if tensors[i].shape[axis] > 1}
            gm = self._trace(internals.fakes_of(inputs, dynamic), place)
            for node in gm.graph.find_nodes(op="get_attr"):
                if isinstance(constant := getattr(gm, str(node.target)), Tensor):
                    originals.refuse(constant)
            self._hand_over(gm)
            return as_export(gm, arguments, self._out_spec, originals, self._watch, strict)

    def _trace(self, fakes: Sequence[Tensor], place: torch.device) -> fx.GraphModule:
        def step(*tensors: Tensor) -> list[Any]:
            # CUDA's attention operators save, for their backward passes, what only those can read.
            plain = sdpa_kernel(SDPBackend.MATH) if place.type == "cuda" else nullcontext()
            # So do the recurrent layers of oneDNN and cuDNN, which also takes weights' addresses.
            is_recurrent = any(isinstance(x, nn.RNNBase) for x in self._module.modules())
            unrolled = internals.without_dnn_libraries() if is_recurrent else nullcontext()
            with unchanged(self._module), torch.enable_grad(), plain, unrolled:
                return self._run(tensors)

        graph = fx.Graph()
        names = [f"state{i}" for i in range(len(self._state))]
        names += [f"batch{i}" for i in range(len(fakes) - len(names))]
        graph.output(graph.call_function(step, tuple(map(graph.placeholder, names))))
        try:
            return functional(fx.GraphModule(nn.Module(), graph), fakes)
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
        given = iter(tensors)
        state = dict(zip(self._state, given, strict=False))
        leaves = {name: state[name].detach().requires_grad_() for name in self._trained}
        batch = [next(given) if isinstance(x, Tensor) else x for x in self._leaves]
        args, kwargs = self._structure.unflatten(batch)
        with internals.swapped_in(self._module, self._under_all_names(state | leaves)):
            with self._watch, SparseLookups(leaves) as sparse, AutocastMarks(open_autocasts()):
                results = self._loss_fn(self._module, *args, **kwargs)
            self._keep_rebound_buffers(state)
            gradients = _gradients(_loss_of(results), leaves, sparse)
        self._counts = {name: len(parts) for name, parts in gradients.items()}
        outputs, self._out_spec = pytree.tree_flatten(results)
        outputs += [part for parts in gradients.values() for part in parts]
        return [x.detach() if isinstance(x, Tensor) else x for x in outputs]

    def _under_all_names(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        first = {id(tensor): name for name, tensor in self._state.items()}
        return {name: tensors[first[id(x)]] for name, x in own_tensors(self._module).items()}

    def _keep_rebound_buffers(self, state: Mapping[str, Tensor]) -> None:
        """`self.average = 0.9 * self.average + ...` is a write too."""
        for name, now in self._module.named_buffers():
            if name in state and now is not state[name]:
                if (now.shape, now.dtype) != (state[name].shape, state[name].dtype):
                    raise Error(f"the model gives its buffer {name!r} another shape or dtype")
                state[name].copy_(now.detach())

    def _hand_over(self, gm: fx.GraphModule) -> None:
        """Takes the gradients off the graph's results, and gives each to its variable."""
        graph, mutated = gm.graph, nodes.mutated_inputs(gm.graph)
        variables = dict(zip(self._state, graph.find_nodes(op="placeholder"), strict=False))
        output, count = graph.output_node(), self._out_spec.num_leaves
        results: Any = output.args[0]
        parts, output.args = iter(results[count:]), (results[:count],)
        writes = graph.find_nodes(op="call_function", target=nodes.aten.copy_.default)
        with graph.inserting_before(next(iter(writes), output)):
            for name, count in self._counts.items():
                if variables[name] in mutated:
                    message = f"the model writes to the parameter {name!r}, which is being trained"
                    raise Error(message, hint="write to the Session's variable between steps")
                gradient = (next(parts) for _ in range(count))
                graph.call_function(nodes.gradient, (variables[name], *gradient))


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, under each of their names."""
    both = (
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    )
    return {name: tensor for named in both for name, tensor in named}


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
    loss: Tensor, leaves: Mapping[str, Tensor], sparse: SparseLookups
) -> dict[str, list[Tensor]]:
    """A tensor for each parameter that the loss depends on, or rows and their ids."""
    looked_up = [lookup.found for lookups in sparse.lookups.values() for lookup in lookups]
    found = iter(torch.autograd.grad(loss, [*leaves.values(), *looked_up], allow_unused=True))
    gradients = {name: [] if x is None else [x] for name, x in zip(leaves, found, strict=False)}
    for name, lookups in sparse.lookups.items():
        rows, dense = as_rows(lookups, [next(found) for _ in lookups]), gradients[name]
        gradients[name] = (
            [dense[0].index_add(0, rows[1], rows[0])] if rows and dense else rows or dense
        )
    return {name: parts for name, parts in gradients.items() if parts}
