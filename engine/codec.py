"""Encodes and decodes the values of quantized variables, with generated kernels."""

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects.ge.encoding import Parts, decode, encode, encode_and_measure
from transroad.dialects.ge.graph import GraphBuilder
from transroad.engine.base import Engine, Function
from transroad.runtime.variables.encoded import EncodedValue
from transroad.support.encoding import Encoding
from transroad.support.index import evaluate
from transroad.support.layout import TensorSpec


class KernelCodec:
    """The store's `Codec`. Where rows stand alone, one build serves any number of them."""

    def __init__(self, engine: Engine):
        self._engine = engine.last_compiler
        self._functions: dict[Hashable, Function] = {}

    def encoder(
        self, declared: TensorSpec, encoding: Encoding, measures: bool
    ) -> Callable[[Tensor], EncodedValue]:
        def graph() -> ModuleOp:
            graph, spec = _graph(declared, encoding)
            value = graph.input("value", spec.dtype, spec.shape)
            if not measures:
                return graph.finish(*encode(value, encoding))
            parts, error = encode_and_measure(value, encoding)
            return graph.finish(*parts, error)

        function = self._function(("encode", declared, encoding, measures), graph)
        return lambda value: EncodedValue(*function([value]))

    def decoder(
        self, declared: TensorSpec, encoding: Encoding
    ) -> Callable[[Sequence[Tensor]], Tensor]:
        def graph() -> ModuleOp:
            graph, spec = _graph(declared, encoding)
            specs = encoding.parts(spec.shape)._asdict().items()
            parts = Parts(*(graph.input(name, x.dtype, x.shape) for name, x in specs))
            return graph.finish(decode(parts, encoding, spec))

        function = self._function(("decode", declared, encoding), graph)
        return lambda parts: function(parts)[0]

    def clear(self) -> None:
        self._functions.clear()

    def _function(self, key: Hashable, graph: Callable[[], ModuleOp]) -> Function:
        if key not in self._functions:
            self._engine.optimize_graph(module := graph())
            self._functions[key] = self._engine.build_graph(module, {}, {}).functions["main"]
        return self._functions[key]


def _graph(declared: TensorSpec, encoding: Encoding) -> tuple[GraphBuilder, TensorSpec]:
    graph = GraphBuilder()
    if not encoding.keeps_rows:
        return graph, declared
    # With an odd hint a GPU kernel assumes no alignment, and so has one variant for all counts.
    rows = graph.symbol("rows", evaluate(declared.shape[0], {}) | 1)
    return graph, TensorSpec(declared.dtype, (rows, *declared.shape[1:]))
