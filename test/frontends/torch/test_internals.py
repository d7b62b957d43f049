"""What we count on in PyTorch's private API. After an upgrade, these say what has moved."""

import re

import pytest
import torch

from transroad.frontends.torch import internals
from transroad.frontends.torch.tracing.swapping import swapped_in

aten = torch.ops.aten


def traced(function, inspect, table=()):
    """`function` compiled, and what `inspect` says of each ATen graph when that is compiled."""
    seen = []

    def keep(gm, fakes, is_backward):
        seen.append(inspect(gm, is_backward))
        return gm

    def backend(gm, inputs):
        return internals.to_aten(gm, inputs, keep, dict(table))

    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=False), seen


def targets(gm, _):
    return [node.target for node in gm.graph.nodes if node.op == "call_function"]


def test_a_write_to_an_input_stays_in_the_graph():
    compiled, seen = traced(lambda x: x.mul_(2), targets)
    compiled(torch.ones(2))
    assert seen == [[aten.mul.Tensor, aten.copy_.default]]


def test_the_backward_pass_is_compiled_when_it_is_needed():
    compiled, seen = traced(lambda x: x.sin(), lambda gm, is_backward: is_backward)
    result = compiled(torch.ones((), requires_grad=True))
    assert seen == [False]
    result.backward()
    assert seen == [False, True]


def test_decompositions_are_found_and_applied():
    assert aten.silu.default in internals.core_decompositions()
    compiled, seen = traced(
        torch.nn.functional.silu, targets, internals.decompositions_of([aten.silu])
    )
    compiled(torch.ones(2))
    assert aten.silu.default not in seen[0]


def test_inputs_are_traced_back_unless_they_were_merged():
    def inspect(gm, _):
        inputs = gm.graph.find_nodes(op="placeholder")
        return [
            *zip(map(internals.input_position, inputs), internals.written_inputs(), strict=True)
        ]

    base = torch.ones(4)
    for inputs, expected in (
        ((torch.ones(3), torch.ones(3)), [(0, False), (1, True)]),
        ((base[1:], base[:3]), [(None, True)]),
    ):
        compiled, seen = traced(lambda x, y: (x * 2, y.add_(1)), inspect)
        compiled(*inputs)
        assert seen == [expected]


def test_there_may_be_any_number_of_recompiles_and_each_has_an_id():
    compiled, seen = traced(lambda x: x + 1, lambda *_: internals.compile_id())
    with torch._dynamo.config.patch(recompile_limit=1), internals.unlimited_recompiles():
        for size in (2, 3):
            compiled(torch.ones(size))
    assert [re.sub(r"^\d+", "", name) for name in seen] == ["/0", "/1"]


def test_a_backends_error_can_be_unwrapped():
    compiled, _ = traced(lambda x: x + 1, lambda *_: 1 / 0)
    with pytest.raises(internals.BackendCompilerFailed) as failure:
        compiled(torch.ones(2))
    assert isinstance(failure.value.inner_exception, ZeroDivisionError)


def test_a_schema_gives_defaults_and_mutability():
    assert internals.schema(aten.add.Tensor).arguments[2].default_value == 1
    assert internals.schema(aten.add_.Tensor).is_mutable


def test_sizes_print_as_python():
    size = internals.sympy_functions.FloorDiv(pytest.importorskip("sympy").Symbol("n"), 3)
    assert eval(internals.PythonPrinter().doprint(size), {"n": 7}) == 2


def test_fakes_have_symbols_where_they_are_asked_for():
    (fake,) = internals.fakes_of([torch.ones(3, 4)], {(0, 1)})
    assert [type(size) for size in fake.shape] == [int, torch.SymInt]


def test_parameters_are_swapped_in_and_out():
    layer, stand_in = torch.nn.Linear(2, 2), torch.ones(2)
    with swapped_in(layer, {"bias": stand_in}):
        assert layer.bias is stand_in
    assert layer.bias is not stand_in


@pytest.mark.filterwarnings("error")
def test_hooks_writes_and_steps_can_be_seen():
    optimizer = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)])
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    internals.mark_stepped(optimizer)
    schedule.step()
    assert not internals.has_hooks(weight) and not internals.has_hooks(optimizer)
    weight.register_hook(print)
    optimizer.register_step_post_hook(print)
    assert internals.has_hooks(weight) and internals.has_hooks(optimizer)
    assert internals.version_of(weight.detach().add_(1)) == 1
