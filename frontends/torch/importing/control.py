"""PyTorch's higher-order operators as branches and loops."""

import operator
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch.fx import GraphModule, Node

from transroad.dialects.ge import control_flow
from transroad.dialects.ge.builder import Builder, Value
from transroad.dialects.ge.compositions import take
from transroad.dialects.ge.control_flow import Values
from transroad.frontends.randomness import Draws
from transroad.frontends.torch.nodes import Unsupported
from transroad.support.dtypes import DType

Body = Callable[..., list[Value]]
"""Lowers a nested graph on these operands."""


def nested_graph(node: object) -> GraphModule | None:
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    found = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return found if isinstance(found, GraphModule) else None


def _branch(
    build: Builder, _: Draws, condition: Any, if_true: Body, if_false: Body, operands: Any
) -> Values:
    if not isinstance(condition, Value):
        return (if_true if condition else if_false)(*operands)
    return control_flow.cond(
        condition.cast(DType.bool),
        lambda: if_true(*operands),
        lambda: if_false(*operands),
    )


def _loop(
    build: Builder, draws: Draws, test: Body, body: Body, initial: Any, others: Any
) -> Values:
    """The test's answer is carried, since a test may have effects, such as an assertion's."""

    def with_answer(carried: Values) -> Values:
        return [test(*carried, *others)[0].reshape([]), *carried]

    def advance(number: Value, _: Value, *carried: Value) -> Values:
        with draws.in_round(number):
            return [number + 1, *with_answer(body(*carried, *others))]

    first = [build.full([], 0, DType.int64), *with_answer(_tensors(initial))]
    return control_flow.while_loop(build, lambda _, goes_on, *rest: goes_on, advance, first)[2:]


def _scan(
    build: Builder, draws: Draws, body: Body, initial: Any, stacks: Any, others: Any
) -> Values:
    def step(at: Value, state: Values) -> tuple[Values, Values]:
        with draws.in_round(at):
            results = body(*state, *(take(x, 0, at) for x in stacks), *others)
        return results[: len(state)], results[len(state) :]

    state, rows = control_flow.scan(build, _tensors(stacks)[0].shape[0], _tensors(initial), step)
    return [*state, *rows]


def _map(build: Builder, draws: Draws, body: Body, stacks: Any, others: Any) -> Values:
    return _scan(build, draws, body, [], stacks, others)


def _tensors(values: Sequence[object]) -> list[Value]:
    if len(tensors := [x for x in values if isinstance(x, Value)]) < len(values):
        raise Unsupported("it carries a Python number")
    return tensors


HIGHER_ORDER: Mapping[str, Callable[..., Values]] = MappingProxyType(
    {"cond": _branch, "while_loop": _loop, "scan": _scan, "map_impl": _map}
)
