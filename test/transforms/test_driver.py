"""What the driver and the pipeline do for every pattern and pass."""

from dataclasses import dataclass

import pytest
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.graph import GraphBuilder
from transroad.dialects.syntax import where
from transroad.dialects.text import parse
from transroad.support.dtypes import DType
from transroad.support.errors import InternalError
from transroad.transforms.driver import apply_patterns, apply_patterns_once
from transroad.transforms.pipeline import Compile
from transroad.transforms.running import run_passes

SOURCE = """func.func @main(%x: tensor<f32>) -> tensor<f32> {
  %sum = ge.add %x, %x : tensor<f32>
  func.return %sum : tensor<f32>
}"""


def test_a_replacement_keeps_the_name_and_the_line():
    def double(op: ge.AddOp, build):
        return build.wrap(op.lhs) * 2

    module = parse(SOURCE, "model.mlir")
    assert apply_patterns(module, [double])
    (new,) = (op for op in module.walk() if isinstance(op, ge.BinaryOp))
    assert (new.name, new.result.name_hint, where(new)) == ("ge.mul", "sum", "model.mlir:2:3")
    assert not apply_patterns(module, [double])


def test_patterns_that_never_settle_are_named():
    def swap(op: ge.AddOp, build):
        return build.wrap(op.rhs) + build.wrap(op.lhs)

    with pytest.raises(InternalError, match="the last was swap"):
        apply_patterns(parse(SOURCE), [swap])


def test_a_pass_that_breaks_dominance_is_caught(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    class Breaker(ModulePass):
        name = "breaker"

        def apply(self, ctx, module):
            (add,) = (op for op in module.walk() if isinstance(op, ge.AddOp))
            add.operands[0] = add.result

    with pytest.raises(InternalError, match="used before it is defined"):
        run_passes(parse(SOURCE), [Breaker()])


@pytest.mark.parametrize("step", [lambda x: x + 1, lambda x: x * x], ids=["line", "diamonds"])
def test_a_long_chain_becomes_a_few_kernels(step):
    graph = GraphBuilder()
    x = graph.input("x", DType.float32, (4, 4))
    for _ in range(600):
        x = step(x)
    run_passes(module := graph.finish(x), [Compile()])
    assert 1 <= sum(op.name == "task.launch" for op in module.walk()) <= 15


def test_a_pattern_may_be_xdsls_own_and_have_options():
    @dataclass
    class Rename(RewritePattern):
        kind: type

        @op_type_rewrite_pattern
        def match_and_rewrite(self, op: ge.AddOp, rewriter: PatternRewriter):
            rewriter.replace(op, self.kind.of(op.operands, op.result_types))

    module = parse(SOURCE, "model.mlir")
    assert apply_patterns(module, [Rename(ge.MulOp)])
    (new,) = (op for op in module.walk() if isinstance(op, ge.BinaryOp))
    assert (new.name, new.result.name_hint, where(new)) == ("ge.mul", "sum", "model.mlir:2:3")


def test_a_pattern_may_replace_two_results_or_none():
    def zeros(op: ge.AttentionOp, build):
        return [build.full(spec_of(x).shape, 0, DType.float32) for x in op.results]

    def drop(op: ge.AssignOp, build):
        return []

    graph = GraphBuilder()
    x = graph.input("x", DType.float32, (4, 4))
    graph.mutable_input("ref", DType.float32, (4, 4)).assign(x)
    module = graph.finish(*graph.attention(x, x, x, None, 1.0, causal=False))
    assert apply_patterns(module, [zeros, drop])
    assert [op.name for op in graph.function.body.ops] == [*["ge.constant"] * 2, "func.return"]


def test_once_means_that_new_ops_are_left():
    def swap(op: ge.AddOp, build):
        return build.wrap(op.rhs) + build.wrap(op.lhs)

    assert apply_patterns_once(parse(SOURCE), [swap])


@pytest.mark.parametrize("apply", [apply_patterns, apply_patterns_once])
def test_what_a_pattern_builds_before_it_declines_goes(apply):
    visits = []

    def hesitate(op: ge.AddOp, build):
        visits.append(op)
        assert len(visits) < 10, "it would never end"
        build.wrap(op.lhs) * 2

    module = parse(SOURCE)
    assert not apply(module, [hesitate])
    assert module.is_structurally_equivalent(parse(SOURCE))


def unannotated(op, build):
    return None


def unwrapped(op: ge.AddOp, build):
    return op.lhs


def itself(op: ge.AddOp, build):
    return build.wrap(op.result)


def too_few(op: ge.AddOp, build):
    return []


def too_many(op: ge.AddOp, build):
    return [build.wrap(op.lhs)] * 2


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (unannotated, "must be a function with a parameter like `op: ge.AddOp`"),
        (unwrapped, "returned BlockArgument, not a Value; use build.wrap"),
        (itself, "returned a result of the ge.add itself"),
        (too_few, "returned 0 values, but its ge.add has 1"),
        (too_many, "returned 2 values, but its ge.add has 1"),
    ],
)
def test_a_faulty_pattern_is_named(pattern, message):
    with pytest.raises(InternalError, match=f"the pattern {pattern.__name__} {message}"):
        apply_patterns(parse(SOURCE), [pattern])
