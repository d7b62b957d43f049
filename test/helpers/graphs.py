"""A builder for small graphs, in which a size is a number or the name of a symbol."""

from transroad.dialects.ge.graph import GraphBuilder
from transroad.support.dtypes import DType

TYPICAL = 100


class Graph(GraphBuilder):
    def tensor(self, *shape, dtype=DType.float32, layout=None):
        sizes = [self.symbol(n, TYPICAL) if isinstance(n, str) else n for n in shape]
        return self.input("x", dtype, sizes, layout)
