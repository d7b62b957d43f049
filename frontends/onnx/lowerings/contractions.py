"""Matrix products."""

from collections import Counter
from collections.abc import Sequence

from transroad.dialects import ge
from transroad.dialects.ge import compositions
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.compositions import widened
from transroad.frontends.lowering import lowers
from transroad.frontends.onnx.lowerings.node import Node
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import axes, product


def multiplied(node: Node, x: Value, y: Value) -> Value:
    """NumPy's `x @ y`, unrounded."""
    a = x.reshape([1, *x.shape]) if x.rank == 1 else x
    b = y.reshape([*y.shape, 1]) if y.rank == 1 else y
    batch = node.common_shape(a.shape[:-2], b.shape[:-2])
    (depth,) = node.common_shape(a.shape[-1:], b.shape[-2:-1])
    rows = a.shape[-2]
    columns = b.shape[-1]
    a = node.fitted(node.fitted(a, (*a.shape[:-1], depth)), (*batch, rows, depth), True)
    b = node.fitted(node.fitted(b, (*b.shape[:-2], depth, columns)), (*batch, depth, columns), True)
    if product(b.shape[:-2]) == 1:  # one matrix serves all rows
        a = a.reshape([product(a.shape[:-1]), depth])
        b = b.reshape([depth, columns])
    if x.dtype in ge.MATRIX_DTYPES:
        result = a.matmul(b, x.dtype.arithmetic).named("matmul")
    elif x.dtype is DType.int8:
        result = a.matmul(b).named("matmul")
    else:
        result = compositions.sum_of_products(a, b)
    shape = list(batch)
    if x.rank > 1:
        shape.append(rows)
    if y.rank > 1:
        shape.append(columns)
    return result.reshape(shape)


@lowers("MatMul")
def matmul(node: Node, x: Value, y: Value) -> Value:
    return multiplied(node, x, y).cast(x.dtype)


@lowers("Gemm")
def gemm(node: Node, x: Value, y: Value, bias: Value | None = None) -> Value:
    alpha, beta = node["alpha"], node["beta"]
    result: Value = multiplied(node, x.T if node["transA"] else x, y.T if node["transB"] else y)
    if not x.dtype.is_float and (alpha % 1 or beta % 1):
        raise Error("it scales integers by a fraction")
    result = result * float(alpha)
    if bias is not None and beta:
        result = result + node.fitted(bias, result.shape, True).cast(result.dtype) * float(beta)
    return result.cast(x.dtype)


Labelled = tuple[Value, str]
"""A tensor, and a letter for each of its axes."""


@lowers("Einsum")
def einsum(node: Node, *operands: Value) -> Value:
    terms, wanted = _labels(node["equation"], [x.rank for x in operands])
    pending = [_distinct(node, *pair) for pair in zip(operands, terms, strict=True)]
    while len(pending) > 1:
        needed = wanted + "".join(labels for _, labels in pending[2:])
        pending[:2] = [_contracted(node, pending[0], pending[1], needed)]
    return _arranged(pending[0], wanted).cast(operands[0].dtype)


def _labels(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Those of each operand and of the result, with digits in place of an ellipsis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, digits = [], ""
    for term, rank in zip(left.split(","), ranks, strict=True):
        own = "9876543210"[10 - (rank - len(term) + 3) :] if "..." in term else ""
        terms.append(term.replace("...", own))
        digits = max(digits, own, key=len)
        if len(terms[-1]) != rank:
            raise Error(f"{term!r} does not name {rank} axes")
    once = sorted(x for x, n in Counter(left).items() if n == 1 and x.isalpha())
    return terms, right.replace("...", digits) if arrow else digits + "".join(once)


def _distinct(node: Node, x: Value, labels: str) -> Labelled:
    """A repeated letter takes a diagonal."""
    unique = "".join(dict.fromkeys(labels))
    if unique == labels:
        return x, labels
    x = node.fitted(x, [x.shape[labels.index(label)] for label in labels])
    shape = [x.shape[labels.index(label)] for label in unique]
    at = axes(len(unique))
    return x.gather(shape, [at[unique.index(label)] for label in labels]), unique


def _arranged(term: Labelled, order: str) -> Value:
    """Summed over the other axes."""
    x, labels = term
    summed = [axis for axis, label in enumerate(labels) if label not in order]
    kept = [*map(labels.index, order)]
    total = widened(x).sum(summed).cast(x.dtype) if summed else x
    return total.transpose([*kept, *summed]).reshape([x.shape[axis] for axis in kept])


def _contracted(node: Node, left: Labelled, right: Labelled, needed: str) -> Labelled:
    a, b = left[1], right[1]
    batch = "".join(x for x in a if x in b and x in needed)
    depth = "".join(x for x in a if x in b and x not in needed)
    rows = "".join(x for x in a if x not in b and x in needed)
    columns = "".join(x for x in b if x not in a and x in needed)
    x = _arranged(left, batch + rows + depth)
    y = _arranged(right, batch + depth + columns)
    count, inner = len(batch), len(batch + depth)
    tall = x.shape[count : count + len(rows)]
    wide = y.shape[inner:]
    x = x.reshape([*x.shape[:count], product(tall), product(x.shape[count + len(rows) :])])
    y = y.reshape([*y.shape[:count], product(y.shape[count:inner]), product(wide)])
    result = multiplied(node, x, y).cast(x.dtype)
    return result.reshape([*result.shape[:count], *tall, *wide]), batch + rows + columns
