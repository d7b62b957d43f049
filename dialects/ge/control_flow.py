"""Builds branches and loops from Python functions, which are called once to fill a region."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.builder import Builder as Inserter
from xdsl.ir import Block, Region
from xdsl.rewriter import InsertPoint

from transroad.dialects import ge
from transroad.dialects.attributes import tensor_type
from transroad.dialects.ge.builder import Builder, Value, checked
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Expr, Size, axes
from transroad.support.layout import TensorSpec

Values = Sequence[Value]
Step = Callable[[Value, Values], tuple[Values, Values]]
"""From a round's position and the state, to the next state and a row for each result."""


def cond(
    condition: Value, if_true: Callable[[], Values], if_false: Callable[[], Values]
) -> list[Value]:
    build, blocks = checked(condition).builder, [Block(), Block()]
    if not (callable(if_true) and callable(if_false)):
        raise Error("a branch is a function", hint="write lambda: [x]")
    with _dropped_on_failure(blocks):
        for block, branch in zip(blocks, (if_true, if_false), strict=True):
            with inside(build, block):
                results = end_with(build, branch())
    return add_region_op(build, ge.IfOp, [_scalar(condition)], results, blocks)


def while_loop(
    build: Builder, test: Callable[..., Value], body: Callable[..., Values], initial: Values
) -> list[Value]:
    blocks = [_block_for(_listed(initial)), _block_for(initial)]
    with _dropped_on_failure(blocks), inside(build, blocks[0]) as carried:
        end_with(build, [_scalar(test(*carried))])
    with _dropped_on_failure(blocks), inside(build, blocks[1]) as carried:
        end_with(build, body(*carried))
    return add_region_op(build, ge.WhileOp, initial, initial, blocks)


def scan(
    build: Builder, length: Size, initial: Values, step: Step, reverse: bool = False
) -> tuple[list[Value], list[Value]]:
    """The last state, and the rows stacked by their positions. There may be no round."""
    if not isinstance(length, Expr) and not (isinstance(length, int) and length >= 0):
        hint = "give a whole number or a symbol. bind() makes a symbol of a value"
        raise Error("the length of a scan is no size", hint=hint)
    zero, initial = build.full([], 0, DType.int64), _listed(initial)
    if length == 1:
        state, rows = _state_and_rows(step(zero, initial))
        return [*state], [row.reshape([1, *row.shape]) for row in rows]
    body = _block_for([zero, *initial])
    with _dropped_on_failure([body]), inside(build, body) as (count, *carried):
        at = (length - 1) - count if reverse else count
        state, rows = _state_and_rows(step(at, carried))
        stacks = [_with_row(_new_stack(body, row, length), at, row) for row in rows]
        end_with(build, [count + 1, *state, *stacks])
    operands = [zero, *initial, *(build.full(x.shape, 0, x.dtype) for x in stacks)]
    with inside(build, test := _block_for(operands)) as (count, *_):
        end_with(build, [count < length])
    _, *results = add_region_op(build, ge.WhileOp, operands, operands, [test, body])
    return results[: len(initial)], results[len(initial) :]


def _listed(values: Values) -> Values:
    if not isinstance(values, Sequence):
        message = f"branches and loops pass lists of values, not a {type(values).__name__}"
        raise Error(message, hint="write [x], or [] for none")
    return values


def _state_and_rows(results: Sequence[Values]) -> tuple[Values, Values]:
    if not isinstance(results, Sequence) or len(results) != 2:
        raise Error("a scan's step gives its state and its rows", hint="return [state], [row]")
    return _listed(results[0]), _listed(results[1])


def _scalar(condition: Value) -> Value:
    """A reduction keeps its axes."""
    return condition.reshape([]) if checked(condition).spec.numel == 1 else condition


def _new_stack(body: Block, row: Value, length: Size) -> Value:
    type = tensor_type(TensorSpec(row.dtype, (length, *row.shape)))
    return row.builder.wrap(body.insert_arg(type, len(body.args)))


def _with_row(stack: Value, at: Value, row: Value) -> Value:
    return stack.scatter(row, [at, *axes(row.rank)])


def _block_for(values: Values) -> Block:
    return Block(arg_types=[tensor_type(checked(x).spec.laid_out(None)) for x in values])


@contextmanager
def inside(build: Builder, block: Block) -> Iterator[list[Value]]:
    """Meanwhile `build` adds to `block`. Gives its arguments."""
    outer, build.point = build.point, Inserter(InsertPoint.at_end(block))
    try:
        yield [*map(build.wrap, block.args)]
    finally:
        build.point = outer


@contextmanager
def _dropped_on_failure(blocks: Sequence[Block]) -> Iterator[None]:
    """Or their ops would still count as users of the values outside."""
    try:
        yield
    except Exception:
        for block in blocks:
            block.drop_all_references()
        raise


def end_with(build: Builder, values: Values) -> Values:
    build.insert(ge.YieldOp.of([checked(x).ssa for x in _listed(values)]))
    return values


def add_region_op(
    build: Builder, kind: type[ge.ControlOp], operands: Values, like: Values, blocks: list[Block]
) -> list[Value]:
    op = kind.create(
        operands=[x.ssa for x in operands],
        result_types=[tensor_type(x.spec.laid_out(None)) for x in like],
        regions=[*map(Region, blocks)],
    )
    return [*map(build.wrap, build.insert(op).results)]
