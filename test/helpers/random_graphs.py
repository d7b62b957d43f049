"""Random `ge` graphs, each decided by a seed.

They are meant for inputs that are small integers, so that most values are exact in any order of
summation. The others are *rough*, and only go through ops that keep a small error small.
"""

import random

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import BlockArgument

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge import compositions
from transroad.dialects.ge.convolving import convolve
from transroad.dialects.ge.encoding import Parts, decode_rows
from transroad.dialects.ge.graph import GraphBuilder
from transroad.support.dtypes import DType
from transroad.support.encoding import CodeFormat
from transroad.support.index import axes, product
from transroad.support.layout import Piece, Strides, Tiling

SYMBOLS = ("a", "b")
SIZES = (1, 2, 2, 3, 4, 4, 5, 6, 8, 16, 17, 35)
MOST_ELEMENTS = 20_000
DTYPES = (*DType, *[DType.float32] * 6)

BINARY = (ge.AddOp, ge.SubOp, ge.MaximumOp, ge.MinimumOp)
COMPARISONS = (ge.EqOp, ge.NeOp, ge.LtOp, ge.LeOp)
BITWISE = (ge.AndOp, ge.OrOp, ge.XorOp)
ROUNDINGS = (ge.FloorOp, ge.CeilOp, ge.TruncOp, ge.RoundOp)


def pick(source, choices):
    """It always takes one number, so that the later choices stay when these change."""
    return choices[int(source.random() * len(choices))]


class RandomGraph:
    def __init__(self, seed, steps=None):
        """With a seed for each of the `steps`, to leave one out changes the others little."""
        self.random, self.graph = random.Random(seed), GraphBuilder()
        self.symbols = [self.graph.symbol(name, self.random.choice(SIZES)) for name in SYMBOLS]
        self.is_static = self.chance(0.4)
        self.values, self.refs, self.rough = [], [], set()
        self.tolerance = 1e-4
        self.values.append(self.new(self.shape(), self.pick(DTYPES)))
        for step in steps or [None] * self.random.randint(2, 10):
            if step is not None:
                self.random.seed(f"{seed} {step}")
            self.step()
        unused = [value for value in self.values if not value.ssa.uses]
        self.module = self.graph.finish(
            *unused, *self.random.choices(self.values, k=self.pick([0, 1]))
        )

    def sizes(self):
        """Values of the symbols to call the graph with."""
        if self.is_static:
            return [dict.fromkeys(SYMBOLS, 1)]
        choices = (0, 1, 2, 7), (1, 2, 3, 5), (4, 9, 16, 19)
        return [{name: self.pick(sizes) for name in SYMBOLS} for sizes in choices]

    def step(self):
        x = self.pick(self.values[-2:] if self.chance(0.7) else self.values)
        self.is_rough = x in self.rough
        kinds = [
            *(self.transpose, self.reshape, self.slice, self.broadcast, self.transdata),
            *(self.concat, self.gather, self.binary, self.binary, self.reduce, self.center),
            self.window,
        ]
        if not self.is_rough:
            kinds += [self.cast, self.unary, self.multiply, self.divide, self.select, self.matmul]
            kinds += [self.matmul, self.attention, self.smooth, self.library, *[self.assign] * 3]
            kinds += [self.scatter, self.assign_rows, self.assign_rows, *[self.weight] * 2]
            kinds += [self.accumulate, self.product, self.convolution]
            kinds += [self.decoded, self.integer_matmul]
        result = self.pick(kinds)(x)
        largest = product(n if isinstance(n, int) else 19 for n in result.shape)
        if largest <= MOST_ELEMENTS and result.rank <= 5:
            self.values.append(result)
            if self.is_rough:
                self.rough.add(result)
                self.tolerance = max(self.tolerance, 0.05 * (result.dtype.bits == 16))

    # Choices

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, choices):
        return pick(self.random, choices)

    def order(self, rank):
        return self.random.sample(range(rank), rank)

    def size(self):
        if not self.is_static and self.chance(0.35):
            return self.pick(self.symbols)
        return 0 if self.chance(0.01) else self.pick(SIZES)

    def shape(self):
        return tuple(self.size() for _ in range(self.pick([0, 1, 2, 2, 2, 2, 3, 3])))

    def reshaped(self, shape):
        start = self.random.randint(0, len(shape))
        end = self.random.randint(start, len(shape))
        size = product(shape[start:end])
        factor = self.pick(
            [n for n in (1, 2, 3, 4, *self.symbols) if size % n == 0 and size != 0] or [1]
        )
        middle = self.pick([[size], [size // factor, factor], [factor, size // factor]])
        return (*shape[:start], *middle, *shape[end:])

    def span(self, size):
        """The start and length of a run that lies inside `size`."""
        spans = [(0, size), (0, (size + 1) // 2), (size // 2, size - size // 2)]
        if isinstance(size, int) and size:
            start = self.random.randrange(size)
            spans += [(start, self.random.randint(1, size - start))] * 2
            if not self.is_static:
                start = self.pick(self.symbols) % size
                spans += [(start, 1), (start, size - start)]
        return self.pick(spans)

    def tiling(self, rank):
        tiles = [self.pick([1, 1, 2, 4, 16]) for _ in range(rank)]
        pieces = [Piece(axis, tile) for axis, tile in enumerate(tiles)]
        pieces += [Piece(axis, tile, True) for axis, tile in enumerate(tiles) if tile > 1]
        return Tiling(tuple(self.random.sample(pieces, len(pieces))))

    def layout(self, shape, may_repeat):
        if not shape or self.chance(0.5):
            return None
        if self.chance(0.4):
            return self.tiling(len(shape))
        strides, stride = [0] * len(shape), self.pick([1, 1, 2])
        for axis in self.order(len(shape)):
            if not (may_repeat and self.chance(0.1)):
                strides[axis], stride = stride, stride * (shape[axis] + self.pick([0, 0, 3]))
        return Strides(tuple(strides))

    # Operands

    def new(self, shape, dtype):
        if self.chance(0.15):
            return self.converted_read(shape, dtype)
        if self.chance(0.2):
            return self.new_ref(shape, dtype).read()
        return self.graph.input("x", dtype, shape, self.layout(shape, may_repeat=True))

    def converted_read(self, shape, dtype, depth=0):
        """A ref's contents, by way of the steps that roads and derived variables are made of."""
        if depth == 4 or not shape or self.chance(0.2 * depth):
            refs = self.refs_like(shape, dtype)
            return (self.pick(refs) if refs else self.new_ref(shape, dtype, 0.9)).read()
        match self.random.randrange(6):
            case 0:
                order = self.order(len(shape))
                old = tuple(shape[order.index(axis)] for axis in range(len(shape)))
                return self.converted_read(old, dtype, depth + 1).transpose(order)
            case 1:
                return self.converted_read(self.reshaped(shape), dtype, depth + 1).reshape(shape)
            case 2 if dtype.is_float:
                return self.converted_read(shape, self.pick(DTYPES), depth + 1).cast(dtype)
            case 3:
                return self.unary(self.converted_read(shape, dtype, depth + 1))
        return self.transdata(self.converted_read(shape, dtype, depth + 1))

    def new_ref(self, shape, dtype, variables=0.6):
        if all(isinstance(size, int) for size in shape) and self.chance(variables):
            ref = self.graph.variable(f"v{len(self.refs)}", dtype, shape)
        else:
            ref = self.graph.mutable_input("r", dtype, shape, self.layout(shape, may_repeat=False))
        self.refs.append(ref)
        return ref

    def like(self, shape, dtype):
        """An exact value: one that exists, a ref's contents, a constant or a new input."""
        exact = [x for x in self.values if x not in self.rough and x.dtype is dtype]
        fitting = [x for x in exact if _broadcasts(x.shape, shape)]
        fitting += [x.T for x in exact if x.rank > 1 and (*x.shape[:-2], *x.shape[:-3:-1]) == shape]
        if (refs := self.refs_like(shape, dtype)) and self.chance(0.4):
            return self.pick(refs).read()
        if fitting and self.chance(0.6):
            return self.pick(fitting).broadcast(shape)
        if self.chance(0.15):
            return self.graph.full(shape, self.pick([0, 1, 2, -1]), dtype)
        if self.chance(0.1):
            position = sum(self.pick([0, 1, 1, -1]) * axis for axis in axes(len(shape)))
            return self.graph.index(shape, position % 4 if self.chance(0.5) else position).cast(
                dtype
            )
        smaller = tuple(1 if self.chance(0.15) else size for size in shape)
        return self.new(smaller, dtype).broadcast(shape)

    def refs_like(self, shape, dtype):
        specs = {ref: spec_of(ref.ssa) for ref in self.refs}
        return [ref for ref, spec in specs.items() if (spec.shape, spec.dtype) == (shape, dtype)]

    def matrix(self, x):
        x = x.reshape((1,) * (2 - x.rank) + x.shape)
        return x if x.dtype in ge.MATRIX_DTYPES else x.cast(self.pick(ge.MATRIX_DTYPES))

    # Steps

    def transpose(self, x):
        return x.transpose(self.order(x.rank))

    def reshape(self, x):
        return x.reshape(self.reshaped(x.shape))

    def slice(self, x):
        if not x.rank:
            return x
        size = x.shape[axis := self.random.randrange(x.rank)]
        spans = [(size - 1, size, -1), (0, (size + 1) // 2, 2), (size // 2, size - size // 2, 1)]
        if isinstance(size, int) and size:
            start = self.random.randrange(size)
            spans += [(start, self.random.randint(1, size - start), 1)] * 2
        return x.narrow(axis, *self.pick(spans))

    def broadcast(self, x):
        shape = (1, *x.shape) if self.chance(0.4) else x.shape
        return x.broadcast([self.size() if size == 1 else size for size in shape])

    def transdata(self, x):
        return x.transdata(self.tiling(x.rank)) if x.rank else x

    def concat(self, x):
        if not x.rank:
            return x
        axis = self.random.randrange(x.rank)
        other = self.like((*x.shape[:axis], self.size(), *x.shape[axis + 1 :]), x.dtype)
        return self.graph.concat(self.pick([[x, other], [other, x], [x, other, x]]), axis)

    def gather(self, x):
        candidates = [axis for axis, size in enumerate(x.shape) if isinstance(size, int) and size]
        if not candidates:
            return x
        axis = self.pick(candidates)
        index = self.like(self.shape()[:2], DType.int64)
        index = index.map(ge.MaximumOp, 0).map(ge.MinimumOp, x.shape[axis] - 1)
        return compositions.take(x, axis, index)

    def scatter(self, x):
        """The places are distinct, since of several updates to one, any may win."""
        if not x.rank:
            return x
        size, at = x.shape[axis := self.random.randrange(x.rank)], list(axes(x.rank))
        start, count = self.span(size)
        updates = self.like((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype)
        at[axis] += start
        if self.chance(0.5):
            is_flipped = self.like((), DType.bool)
            place = self.graph.index(updates.shape, at[axis])
            at[axis] = is_flipped.select(-place + (size - 1), place)
        return x.scatter(updates, at)

    def accumulate(self, x):
        """Several updates may go to one place."""
        candidates = [axis for axis, size in enumerate(x.shape) if isinstance(size, int) and size]
        if not candidates or x.dtype.bits < 32:
            return x
        axis = self.pick(candidates)
        shape = (*x.shape[:axis], self.size(), *x.shape[axis + 1 :])
        index = self.like(shape, DType.int64)
        index = index.map(ge.MaximumOp, 0).map(ge.MinimumOp, x.shape[axis] - 1)
        updates = self.like(shape, x.dtype)
        return x.scatter(updates, compositions.along(x, axis, index), accumulate=True)

    def window(self, x):
        if not x.rank:
            return x
        shape, (*at, tap) = list(x.shape), axes(x.rank + 1)
        axis, step = self.random.randrange(x.rank), self.pick([1, 1, 2])
        shape[axis] = shape[axis] // step + self.pick([0, 1])
        at[axis] = at[axis] * step + tap * self.pick([1, 2]) - self.pick([0, 1, 2])
        return x.window([*shape, self.pick([1, 2, 3])], at, self.pick([0, 0, 1]))

    def product(self, x):
        signs = (x > 0).select(self.graph.full(x.shape, 1, DType.float32), -1)
        return signs.reduce(ge.ProductOp, self.order(x.rank)[:1])

    def convolution(self, x):
        if not 3 <= x.rank <= 4 or not isinstance(x.shape[1], int) or not x.shape[1]:
            x = self.new((self.size(), self.pick(SIZES), self.size()), DType.float32)
        x, (batch, channels, *sizes) = x.cast(DType.float32), x.shape
        groups = self.pick([n for n in (1, 1, 2, channels) if channels % n == 0])
        filters, taps = groups * self.pick([1, 2, 5, 16]), [self.pick([1, 2, 3]) for _ in sizes]
        weight = self.converted_read((filters, channels // groups, *taps), x.dtype)
        steps = [[self.pick(choices) for _ in sizes] for choices in ([1, 1, 2], [0, 1], [1, 1, 2])]
        shape = (batch, filters, *(size // 2 + 1 for size in sizes))
        is_transposed = self.chance(0.25)
        if is_transposed or 0 in sizes:  # an infinite weight may or may not meet a zero
            weight = _finite(weight)
        return convolve(x, weight, shape, steps, is_transposed)

    def binary(self, x):
        kinds = BINARY if x.dtype.is_float else (*BINARY, *BITWISE)
        kinds = (*kinds, ge.ShlOp, ge.ShrOp) if x.dtype is DType.int64 else kinds
        operands = x, self.like(x.shape, x.dtype)
        return self.graph.apply(self.pick(kinds), *self.random.sample(operands, 2))

    def multiply(self, x):
        return x * self.like(x.shape, x.dtype)

    def divide(self, x):
        if x.dtype.is_float:
            return (x / self.pick([2, 4, -2])).map(self.pick(ROUNDINGS))
        divisor = self.like(x.shape, x.dtype)
        return x.map(self.pick([ge.DivOp, ge.RemOp]), divisor.eq(0).select(1, divisor))

    def unary(self, x):
        return x.map(self.pick([ge.NegOp, ge.AbsOp]))

    def select(self, x):
        condition = x.map(self.pick(COMPARISONS), self.like(x.shape, x.dtype))
        return condition.select(x, self.like(x.shape, x.dtype)) if self.chance(0.7) else condition

    def cast(self, x):
        dtype = self.pick(DTYPES)
        if x.dtype.is_float and not dtype.is_float:  # outside the range, the result is undefined
            x = (abs(x) < 100).select(abs(x), 0)
        return x.cast(dtype)

    def reduce(self, x):
        over = self.order(x.rank)[: self.pick([1, 1, 1, 2, 3])]
        return x.reduce(self.pick([ge.SumOp, ge.SumOp, ge.MaxOp, ge.MinOp]), over)

    def center(self, x):
        return x - self.reduce(x)

    def matmul(self, x):
        x = self.matrix(x)
        *batch, _, inner = x.shape
        batch, columns = batch if self.chance(0.5) else (), self.pick([self.size(), 64, 70])
        if self.chance(0.5):
            other = self.like((*batch, inner, columns), x.dtype)
        else:
            other = self.like((*batch, columns, inner), x.dtype).T
        return x.matmul(other, self.pick([None, DType.float32]))

    def weight(self, x):
        x = self.matrix(x)
        return x @ self.converted_read((x.shape[-1], self.pick([5, 17, 35, 64])), x.dtype)

    def decoded(self, x):
        """A quantized weight, which is multiplied from either side, or is a result."""
        x, format = self.matrix(x), self.pick([*CodeFormat])
        if not isinstance(depth := x.shape[-1], int) or not 0 < depth <= 256:
            return x
        rows, group = self.pick([5, 17, 64]), self.pick([1, 3, 16, 32, 64])
        groups, length = -(-depth // group), -(-depth // format.per_byte) + self.pick([0, 0, 13])
        part = self.pick([self.like, self.converted_read])
        codes = part((rows, length), format.dtype)
        codes = codes & 0x37 if format is CodeFormat.fp8 else codes  # no NaN, and nothing huge
        parts = Parts(codes, _finite(part((rows, groups), self.pick(ge.MATRIX_DTYPES))))
        zero_points = self.pick([0, 8, None])
        zero_points = part((rows, groups), DType.int8) if zero_points is None else zero_points
        weight = decode_rows(parts, zero_points, format, group, depth, DType.float32)
        self.is_rough = True
        if self.chance(0.2):
            return weight
        y = x.cast(DType.float32) @ weight.T
        return _finite(y) @ weight if self.chance(0.3) else y

    def integer_matmul(self, x):
        x = self.matrix(x)
        x = _finite(x).map(ge.MinimumOp, 99).map(ge.MaximumOp, -99).cast(DType.int8)
        shape = x.shape[-1], self.pick([5, 17, 64])
        is_variable = isinstance(shape[0], int) and self.chance(0.5)
        return x @ (self.converted_read if is_variable else self.like)(shape, DType.int8)

    def attention(self, x):
        query = self.matrix(x).map(ge.MinimumOp, 3).map(ge.MaximumOp, -3)
        (*batch, rows, features), keys = query.shape, self.size()
        if not isinstance(features, int) or features > 128:
            return query
        key = self.like((*batch, keys, features), query.dtype)
        value = self.like((*batch, keys, self.pick(SIZES)), query.dtype)
        bias = None
        if self.chance(0.5):
            bias = self.like((*batch, rows, keys), query.dtype)
            bias = (bias < 0).select(-float("inf"), bias)
        self.is_rough = True
        self.tolerance = max(self.tolerance, 0.05 * (query.dtype.bits == 16))
        if (is_causal := self.chance(0.4)) or bias is not None:  # what is hidden may be skipped
            query, key, value = (_finite(x) for x in (query, key, value))
            bias = None if bias is None else (bias < 9).select(bias, 0)
        elif not isinstance(key.ssa, BlockArgument):  # if it is large, a weight may round to zero
            value = _finite(value)
        result, log_sum_exp = self.graph.attention(query, key, value, bias, 0.125, is_causal)
        if self.chance(0.3):
            self.values.append(log_sum_exp)
            self.rough.add(log_sum_exp)
        return result

    def smooth(self, x):
        x, self.is_rough = x.cast(DType.float32), True
        if not x.rank or self.chance(0.3):
            return x.map(self.pick([ge.TanhOp, ge.ErfOp]))
        axis = self.random.randrange(x.rank)
        if self.chance(0.5):
            return compositions.softmax(x, axis)
        return compositions.normalize(x, [axis], 1.0)[0]

    def library(self, x):
        return library_call(
            x.transdata(None), self.pick(["aten.clone.default", "aten.alias.default"])
        )

    def assign(self, x):
        """Gives a value that was read before or after the assign, or the one assigned."""
        refs = self.refs_like(x.shape, x.dtype)
        ref = self.pick(refs) if refs and self.chance(0.9) else self.new_ref(x.shape, x.dtype)
        old = ref.read()
        ref.assign(new := x + old if self.chance(0.4) else x)
        return self.pick([old, new, ref.read()])

    def assign_rows(self, x):
        """Updates some rows, or rows of those, from themselves, from others or from elsewhere."""
        refs = [ref for ref in self.refs if ref.spec.shape]
        if not refs and not x.rank:
            return x
        whole = rows = self.pick(refs) if refs else self.new_ref(x.shape, x.dtype)
        for _ in range(self.pick([1, 1, 2])):
            rows = rows.rows(*self.span(rows.spec.shape[0]))
        before, old, count = whole.read(), rows.read(), rows.spec.shape[0]
        others = whole.rows(self.pick([0, whole.spec.shape[0] - count]), count).read()
        new = self.pick([others, self.like(old.shape, old.dtype)])
        rows.assign(old + new if self.chance(0.5) else new)
        return self.pick([before, old, rows.read(), whole.read(), whole.read()])


def library_call(x, operator, arguments='{"args": [{"tensor": 0}]}'):
    """A PyTorch operator whose result is said to be like its operand."""
    properties = {"operator": StringAttr(operator), "arguments": StringAttr(arguments)}
    return x.builder.emit(ge.LibraryOp, [x], x.spec, **properties)


def _finite(x):
    return (abs(x) < float("inf")).select(x, 1)


def _broadcasts(old, new):
    aligned = zip(reversed(old), reversed(new), strict=False)
    return len(old) <= len(new) and all(a in (1, b) for a, b in aligned)
