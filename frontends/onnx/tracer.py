"""Lowers a model's nodes to one `ge` function, for the sizes around those of one call."""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto
from torch import Tensor
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr
from transroad.dialects.ge.builder import Value
from transroad.dialects.ge.folding import ElementFolder, NotFoldable, constant
from transroad.dialects.ge.graph import GraphBuilder
from transroad.frontends.ir import standalone_trace
from transroad.frontends.named import array_of, tensor_of
from transroad.frontends.onnx import operators
from transroad.frontends.onnx.boundary import with_result_types
from transroad.frontends.onnx.data_sizes import BindingFolder, DataShapeEnv
from transroad.frontends.onnx.lowerings import LOWERINGS
from transroad.frontends.onnx.lowerings.carried import (
    Carried,
    Typed,
    as_result,
    from_argument,
    from_stored,
    type_of,
    typed,
)
from transroad.frontends.onnx.lowerings.codes import Unpacked
from transroad.frontends.onnx.lowerings.node import Node
from transroad.frontends.onnx.lowerings.on_carriers import lower_on_carriers, not_taken
from transroad.frontends.onnx.lowerings.qdq import lower_on_codes
from transroad.frontends.onnx.model import Input, Model
from transroad.frontends.onnx.operators import Opsets
from transroad.frontends.onnx.tensors import Packing, read_tensor
from transroad.frontends.onnx.unrounded import Unrounded
from transroad.frontends.randomness import Draws
from transroad.frontends.source import CallingConvention, Guard, Trace
from transroad.support.dtypes import as_dtype
from transroad.support.errors import Error
from transroad.support.index import Expr, Shape, Size, evaluate
from transroad.support.shape_env import ShapeEnv, SymbolInfo
from transroad.support.utils.collector import collector_paused

Scope = ChainMap[str, Any]
_REFUSED = object()
"""Stands for the results of a node that was refused, so that later ones are not blamed."""


class NeedsInputs(Exception):
    """A trace without a call has met an input that decides a shape."""


class OnnxGuard(Guard):
    def __init__(
        self, shapes: Sequence[Shape], guards: Sequence[Size], fixed: Mapping[int, Tensor]
    ):
        """`fixed` has the inputs on whose elements the trace is specialised, by position."""
        self._shapes = shapes
        self._guards = guards
        self._fixed = fixed
        self.is_cacheable = not fixed

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        sizes: dict[str, int] = {}
        for shape, tensor in zip(self._shapes, tensors, strict=True):
            if len(shape) != tensor.ndim:
                return False
            for size, given in zip(shape, tensor.shape, strict=True):
                if isinstance(size, Expr):
                    size = sizes.setdefault(str(size), max(given, 1))  # no symbol stands for 0
                if given != size:
                    return False
        if any(evaluate(guard, sizes) < 0 for guard in self._guards):
            return False
        return all(_has_elements(tensors[position], x) for position, x in self._fixed.items())


def _has_elements(tensor: Tensor, wanted: Tensor) -> bool:
    return not tensor.is_meta and torch.equal(wanted, tensor.to(wanted.device))


class Tracer:
    def __init__(
        self, model: Model, shapes: Sequence[Sequence[int]], tensors: Sequence[Tensor] | None
    ):
        """`tensors` are the call's, if any. They are read only where they decide a shape."""
        self._model = model
        self._tensors = tensors
        self._symbols: dict[object, Size] = {}
        self._constants: dict[SSAValue, NDArray[Any]] = {}
        self._fixed: dict[int, Tensor] = {}
        self._static: set[SSAValue] = set()
        """What depends on sizes and constants alone."""
        self._unrounded = Unrounded()
        self.builder = GraphBuilder()
        self.sizes = DataShapeEnv(self.builder)
        is_constant = self._constants.__contains__
        self.folder = BindingFolder(self.builder, self.sizes, self._contents, is_constant)
        self.draws = Draws(self.builder)
        self._inputs = list(map(self._input, model.inputs, shapes))

    @collector_paused()
    def trace(self, place: torch.device) -> Trace:
        model, builder = self._model, self.builder
        pairs = zip(model.inputs, self._inputs, strict=True)
        scope = Scope({x.name: from_argument(value, x.format) for x, value in pairs})
        for name, array in model.constants.items():
            scope[name] = self._stored(array, model.packings.get(name))
        for name, (dtype, shape) in model.variables.items():
            scope[name] = builder.variable(name, dtype, shape).read()
            if packing := model.packings.get(name):
                scope[name] = from_stored(scope[name], packing)
        refusals = []
        for node in model.graph.node:
            where = StringAttr(f"{model.label}, node {operators.name_of(node)!r}")
            builder.location = FileLineColLoc(where, IntAttr(0), IntAttr(0))
            try:
                if all(scope.get(name) is not _REFUSED for name in node.input):
                    self._lower(node, scope, model.opsets)
                    continue
            except Error as error:
                refusals.append((node, error.message))
            scope.update(dict.fromkeys(filter(None, node.output), _REFUSED))
        if refusals:
            raise operators.refusal(model.label, refusals, model.opsets)
        return self._finish([_look_up(scope, name) for name in model.outputs], place)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If it fails, what it has built and assumed is undone."""
        block = self.builder.point.insertion_point.block
        before, fixed = {*block.ops}, {**self._fixed}
        try:
            with self.sizes.undone_on_failure(), self.folder.scope():
                yield
        except Error:
            self._fixed = fixed
            for op in reversed([*block.ops]):
                if op not in before and not self.draws.is_seed(op):
                    block.erase_op(op, safe_erase=False)
            raise

    def constant(self, array: NDArray[Any]) -> Value:
        """A `ge.constant` if all its elements are equal, or else an input: the IR holds no data."""
        dtype = as_dtype(array.dtype.name)
        flat = np.ascontiguousarray(array).reshape(-1)
        bits = flat.view(f"u{flat.itemsize}")
        if (bits == bits[:1]).all():
            first = flat[0] if flat.size else 0
            value = self.builder.full(array.shape, (float if dtype.is_float else int)(first), dtype)
        else:
            value = self.builder.input("constant", dtype, array.shape)
            self._constants[value.ssa] = array
        self._static.add(value.ssa)
        return value

    def stored(self, tensor: TensorProto) -> Typed:
        packing = Packing.of(tensor)
        array = (packing.read if packing else read_tensor)(tensor, self._model.path)
        return self._stored(array, packing)

    def known(self, x: Value) -> NDArray[Any] | None:
        """Its elements, however many, if it is a constant."""
        if (number := constant(x.ssa)) is not None:
            return np.full([*map(self.sizes.constant, x.shape)], number)
        return self._constants.get(x.ssa)

    def _stored(self, array: NDArray[Any], packing: Packing | None) -> Typed:
        if packing is None:
            return self.constant(array)
        return typed(self.constant(packing.unpacked(array)), packing.format)

    def _input(self, declared: Input, shape: Sequence[int]) -> Value:
        sizes: list[Size] = []
        for axis, size in enumerate(shape):
            dimension = declared.shape[axis] if declared.shape else None
            # Dimensions of one name that differ in this call are as good as unnamed.
            key = (dimension, size) if isinstance(dimension, str) else (declared, axis)
            if size and not isinstance(dimension, int) and key not in self._symbols:
                name = self._symbol_name(dimension or f"{declared.name}_{axis}")
                self.builder.symbol(name, size, 1)
                self._symbols[key] = self.sizes.declare(name, SymbolInfo(hint=size, least=1))
            sizes.append(self._symbols.get(key, size))
        return self.builder.input(declared.name, declared.dtype, sizes)

    def _symbol_name(self, text: str) -> str:
        name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
        if re.fullmatch(r"\d.*|[dis]\d+|mod|floordiv|", name):
            name = f"n_{name}"
        while name in self.sizes.symbols:
            name += "_"
        return name

    def _contents(self, argument: SSAValue) -> NDArray[Any]:
        if argument in self._constants:
            return self._constants[argument]
        if self._tensors is None:
            raise NeedsInputs
        position = [x.ssa for x in self._inputs].index(argument)
        if position not in self._fixed:
            self._fixed[position] = self._tensors[position].clone()
        return array_of(self._fixed[position])

    def _lower(self, node: NodeProto, scope: Scope, opsets: Opsets) -> None:
        schema = operators.schema_of(node, opsets)
        inputs = [_look_up(scope, name) if name else None for name in node.input]
        try:
            if (operator := operators.operator_of(node)) in LOWERINGS:
                context = Node(node, schema, self, partial(self._run_graph, scope, opsets))
                lowering = partial(LOWERINGS[operator], context)
                made = lower_on_carriers(context, schema, lowering, inputs)
                made = lower_on_codes(context, lowering, inputs) if made is None else made
                if made is None:
                    made = self._unrounded.lower(operator, lowering, inputs)
                results = [*made] if isinstance(made, list) else [made]
            else:
                body = operators.body_of(node, schema, opsets[schema.domain], inputs)
                inner = Scope(dict.fromkeys(body.input) | dict(zip(body.input, inputs)))  # noqa: B905
                self._run(body.node, inner, {**opsets, **operators.opsets_of(body.opset_import)})
                results = [inner.get(name) for name in body.output]
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, AttributeError) and isinstance(error.obj, Carried):
                raise not_taken(error.obj.format) from error  # a subgraph gave it
            found = ", ".join(str(x.spec) for x in inputs if isinstance(x, Value))
            raise Error(f"its attributes do not go with its inputs {found} ({error})") from error
        is_static = node.op_type in ("Shape", "Size") or all(
            isinstance(x, Value) and x.ssa in self._static for x in inputs if x is not None
        )
        for position, name in enumerate(node.output):
            if not name:
                continue
            result = results[position] if position < len(results) else None
            if result is None:
                raise Error(f"its result {position} is not supported")
            if isinstance(result, Value):
                result = self._folded(result) if is_static else result
                result.named(result.ssa.name_hint or node.op_type.lower())
            scope[name] = result

    def _folded(self, x: Value) -> Value:
        """One number becomes a constant or a size, if that holds for all sizes."""
        is_known = isinstance(x.ssa.owner, ge.ConstantOp) or isinstance(x, Unpacked)
        if x.spec.numel == 1 and not is_known:
            sizes = ShapeEnv(
                self.sizes.symbols
            )  # with guards of its own, which the trace never gets
            with suppress(Error):
                (number,) = ElementFolder(sizes, self._constant_contents).elements(x.ssa)
                x = x if sizes.guards else self.builder.full(x.shape, number, x.dtype)
        self._static.add(x.ssa)
        return x

    def _constant_contents(self, argument: SSAValue) -> NDArray[Any]:
        if argument not in self._constants:
            raise NotFoldable
        return self._constants[argument]

    def _run(self, nodes: Iterable[NodeProto], scope: Scope, opsets: Opsets) -> None:
        for node in nodes:
            try:
                self._lower(node, scope, opsets)
            except Error as error:
                raise Error(f"in its {node.op_type}, {error.message}") from error

    def _run_graph(
        self, outer: Scope, opsets: Opsets, graph: GraphProto, inputs: Sequence[Any]
    ) -> list[Any]:
        scope = outer.new_child({x.name: self.stored(x) for x in graph.initializer})
        scope.update(zip((x.name for x in graph.input), inputs, strict=True))
        self._run(graph.node, scope, opsets)
        return [_look_up(scope, x.name) for x in graph.output]

    def _finish(self, outputs: Sequence[Any], place: torch.device) -> Trace:
        types, outputs = [*map(type_of, outputs)], [*map(as_result, outputs)]
        function = self.builder.function
        guards = self.sizes.guards
        if guards:
            self.builder.insert(ge.RequireOp.of(guards=SizesAttr(guards)))
        module = self.builder.finish(*outputs)
        self.builder.drop_dead_code()
        for name in {*self.sizes.from_data} - ge.bound_symbols(module):
            module.body.block.erase_op(ge.symbols(module)[name])
        for argument in [x for x in self._constants if not x.uses]:
            function.body.block.erase_arg(argument)  # type: ignore[arg-type]
            del self._constants[argument]
        function.arg_attrs = None
        function.update_function_type()
        constants = [tensor_of(x, "a constant").contiguous() for x in self._constants.values()]
        names = [x.name for x in self._model.inputs]
        convention = replace(
            CallingConvention.by_name(names, self._model.outputs),
            constants=constants,
            fixed={names[position]: x for position, x in self._fixed.items()},
        )
        guard = OnnxGuard([x.shape for x in self._inputs], guards, self._fixed)
        return with_result_types(standalone_trace(module, convention, place, guard), types)


def _look_up(scope: Scope, name: str) -> Any:
    if scope.get(name, _REFUSED) is _REFUSED:
        raise Error(f"no earlier node gives {name!r}", hint="look for a missing node, or a cycle")
    return scope[name]
