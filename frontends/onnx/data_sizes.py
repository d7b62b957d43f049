"""Sizes that data decides. They are symbols that the graph binds as it runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr, spec_of
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.folding import ElementFolder, NotFoldable
from transroad.dialects.ge.graph import GraphBuilder
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Expr, Size, variables
from transroad.support.shape_env import ShapeEnv, SymbolInfo

TYPICAL = 256
"""The size hint, where nothing suggests another."""
MOST_SETTINGS = 16
"""A tensor with more elements is data, and no shape or list of settings."""

_EXACT = ge.AddOp | ge.SubOp | ge.MulOp | ge.EqOp | ge.NeOp | ge.CastOp
_NEVER_FOLDED = ge.MatrixOp | ge.ConvolutionOp | ge.ScatterOp | ge.RandomOp | ge.DecodeOp


class DataShapeEnv(ShapeEnv):
    """No guard can choose a build by such a size, so what is assumed of one is checked later."""

    def __init__(self, builder: GraphBuilder):
        super().__init__()
        self._builder = builder
        self.from_data: list[str] = []
        self.extremes: dict[tuple[object, frozenset[Size]], Size] = {}
        self._only_proves = False

    def bind(self, value: Value, hint: int = TYPICAL) -> Expr:
        name = str(self._builder.bind(value, hint))
        self.from_data.append(name)
        return self.declare(name, SymbolInfo(hint))

    def depends_on_data(self, *sizes: Size) -> bool:
        return not variables(*sizes).isdisjoint(self.from_data)

    @contextmanager
    def only_proving(self) -> Iterator[None]:
        """Meanwhile a question that data decides raises `NotFoldable`."""
        outer, self._only_proves = self._only_proves, True
        try:
            yield
        finally:
            self._only_proves = outer

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        guards = {**self._guards}
        try:
            yield
        except Error:
            self._guards = guards
            raise

    def require(self, *guards: Size) -> None:
        for guard in guards:
            if not self.depends_on_data(guard):
                super().require(guard)
            elif not self.is_nonnegative(guard):
                if self._only_proves:
                    raise NotFoldable
                self._builder.insert(ge.RequireOp.of(guards=SizesAttr((guard,))))

    def constant(self, size: Size) -> int:
        if self.depends_on_data(size):
            raise NotFoldable
        return super().constant(size)

    def equal(self, a: Size, b: Size) -> bool:
        """Lowerings ask this of sizes that must match, and to find axes of size 1."""
        if not self._is_open(a - b - 1) and not self._is_open(b - a - 1):
            return super().equal(a, b)
        if self.is_nonnegative(a - b - 1) or self.is_nonnegative(b - a - 1):
            return False
        if 1 in (a, b):
            self.require((a - b) * (a - b) - 1)
            return False
        self.require(a - b, b - a)
        return True

    def minimum(self, a: Size, b: Size) -> Size:
        if not self._is_undecided(a, b):
            return self._ordered(a, b)[0]
        if self.is_nonnegative(a) and self.is_nonnegative(b):
            return self._extreme(min, a, b)
        return a - self._extreme(max, a - b, 0)

    def maximum(self, a: Size, b: Size) -> Size:
        if not self._is_undecided(a, b):
            return self._ordered(a, b)[1]
        return b + self._extreme(max, a - b, 0)

    def _ordered(self, a: Size, b: Size) -> tuple[Size, Size]:
        if self.is_nonnegative(a - b):
            return b, a
        return (a, b) if self.holds(b - a) else (b, a)

    def _is_open(self, size: Size) -> bool:
        return (
            self.depends_on_data(size) and not self._only_proves and not self.is_nonnegative(size)
        )

    def _is_undecided(self, a: Size, b: Size) -> bool:
        return self._is_open(a - b) and self._is_open(b - a)

    def _extreme(self, which: Callable[[int, int], int], a: Size, b: Size) -> Size:
        if (key := (which, frozenset((a, b)))) not in self.extremes:
            kind = ge.MinimumOp if which is min else ge.MaximumOp
            value = self._builder.full([], a, DType.int64).map(kind, b)
            self.extremes[key] = self.bind(value, which(self.hint(a), self.hint(b)))
        return self.extremes[key]


class Origin(IntEnum):
    """What a value depends on."""

    sizes = 0
    inputs = 1
    """Its elements are known in a trace that is specialised on them."""
    computed = 2


class BindingFolder(ElementFolder):
    """An integer that cannot be folded becomes a size from data."""

    def __init__(
        self,
        builder: GraphBuilder,
        sizes: DataShapeEnv,
        contents: Callable[[SSAValue], Any],
        is_constant: Callable[[SSAValue], bool],
    ):
        super().__init__(sizes, contents)
        self._builder, self._env, self._is_constant = builder, sizes, is_constant
        self._origins: dict[SSAValue, Origin] = {}

    def elements(self, value: SSAValue) -> list[Any]:
        with self._env.only_proving():
            return super().elements(value)

    def decided(self, value: SSAValue) -> Any:
        """Its one element, or None if only a call can tell."""
        if self._origin(value) is not Origin.computed:
            with suppress(NotFoldable), self._env.only_proving():
                (number,) = ElementFolder(self._env, self._contents).elements(value)
                return number
        return None

    @contextmanager
    def scope(self) -> Iterator[None]:
        """What is bound meanwhile is not used afterwards."""
        found, extremes = {**self._found}, {**self._env.extremes}
        try:
            yield
        finally:
            self._found, self._env.extremes = found, extremes

    def _compute(self, value: SSAValue, index: tuple[int, ...]) -> Any:
        if self._origin(value) is not Origin.computed or self._keeps_sizes(value.owner):
            with suppress(NotFoldable):
                return super()._compute(value, index)
        if not _is_integer(value):
            raise NotFoldable
        rank = len(index)
        return self._env.bind(self._builder.wrap(value).slice(index, [1] * rank, [1] * rank))

    def _keeps_sizes(self, op: object) -> bool:
        """Whether its elements are told from its operands', which may be sizes from data."""
        if isinstance(op, Operation) and not all(map(_is_small, op.operands)):
            return False
        if isinstance(op, ge.GatherOp):
            return all(self._origin(x) is not Origin.computed for x in op.indices)
        if isinstance(op, _EXACT):
            return all(map(_is_integer, op.operands))
        return isinstance(op, ge.ViewOp | ge.ConcatOp | ge.SelectOp)

    def _origin(self, value: SSAValue) -> Origin:
        """It keeps its own stack, since a graph is deeper than Python's."""
        todo = [value]
        while todo:
            op = todo[-1].owner
            is_followed = isinstance(op, ge.PureOp) and not isinstance(op, _NEVER_FOLDED)
            operands = op.operands if isinstance(op, Operation) and is_followed else ()
            if waiting := [x for x in operands if x not in self._origins]:
                todo += waiting
            elif is_followed:
                origin = max(map(self._origins.__getitem__, operands), default=Origin.sizes)
                is_many = isinstance(op, ge.ReduceOp) and not _is_small(op.source)
                is_data = origin is Origin.inputs and is_many
                self._origins[todo.pop()] = Origin.computed if is_data else origin
            elif isinstance(op, Operation) or not isinstance(op.parent_op(), func.FuncOp):
                self._origins[todo.pop()] = Origin.computed
            else:
                is_constant = self._is_constant(todo[-1])
                self._origins[todo.pop()] = Origin.sizes if is_constant else Origin.inputs
        return self._origins[value]


def _is_integer(value: SSAValue) -> bool:
    return (dtype := spec_of(value).dtype) is not DType.bool and not dtype.is_float


def _is_small(value: SSAValue) -> bool:
    return isinstance(count := spec_of(value).numel, int) and count <= MOST_SETTINGS
