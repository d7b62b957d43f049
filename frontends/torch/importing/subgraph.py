"""A run of nodes that becomes one ge function."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import Node
from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr, tensor_type
from transroad.dialects.ge.builder import Ref, Value
from transroad.dialects.ge.graph import GraphBuilder
from transroad.dialects.verify import sizes_of
from transroad.frontends.torch import nodes
from transroad.frontends.torch.capture.autocast import has_autocast_off
from transroad.frontends.torch.importing.numbers import compute_number
from transroad.frontends.torch.internals import OpOverload, schema
from transroad.frontends.torch.lowerings import LOWERINGS
from transroad.frontends.torch.lowerings.call import Call
from transroad.frontends.torch.nodes import Unsupported, example
from transroad.frontends.torch.provenance import location_of, name_of, operator_of
from transroad.frontends.torch.specs import Specs, element_type
from transroad.support.dtypes import DType
from transroad.support.errors import Error
from transroad.support.index import Expr, Size, variables
from transroad.support.layout import TensorSpec
from transroad.support.library_call import (
    ASSERT_OPERATOR,
    OWN_DEVICE,
    SEED_OPERATOR,
    Argument,
    LibraryCall,
    Reference,
)

NUMBER_DTYPES = {SymBool: DType.bool, SymInt: DType.int64, SymFloat: DType.float64}
"""A number that is not a size is passed in as a 0-d tensor of this dtype."""


class Subgraph:
    """Takes nodes one by one. What they need from outside becomes an input.

    `views` have been lowered before, and are lowered again from their bases wherever they are
    used. `mutated` are the graph's inputs that become refs. A method that raises `Unsupported`
    leaves only dead ops behind.
    """

    def __init__(self, specs: Specs, views: Container[Node], mutated: Container[Node]):
        self._specs = specs
        self._views = views
        self._mutated = mutated
        self._builder = GraphBuilder()
        self._arguments: dict[Node, SSAValue] = {}
        self.results: dict[Node, Value] = {}
        self.outputs: list[Node] = []
        self._seed: SSAValue | None = None
        self._draws = 0

    @property
    def function(self) -> func.FuncOp:
        return self._builder.function

    @property
    def inputs(self) -> list[Node]:
        return list(self._arguments)

    @property
    def variables(self) -> dict[str, ge.VariableOp]:
        return ge.declared_variables(self._builder.module)

    @property
    def symbols(self) -> list[str]:
        return sorted(variables(*(size for op in self.function.walk() for size in sizes_of(op))))

    @property
    def is_empty(self) -> bool:
        return len(self.function.body.ops) == 1 and not self.outputs

    def declare(self, node: Node) -> None:
        """Makes it an input."""
        if node not in self._arguments:
            spec = self._input_spec(node)
            declare = self._builder.mutable_input if node in self._mutated else self._builder.input
            self._arguments[node] = declare(name_of(node), spec.dtype, spec.shape, spec.layout).ssa

    def lower(self, node: Node) -> None:
        """Express `node` in ge ops."""
        if (lowering := LOWERINGS.get(operator_of(node))) is None:
            raise Unsupported("it has no lowering")
        expected = self._expected_results(node)
        arguments = [self._argument(*pair) for pair in nodes.schema_arguments(node)]
        last = self.function.body.block.last_op
        with self._building(node):
            made = lowering(Call(node, self._builder, self._specs, self._draw), *arguments)
        if has_autocast_off(node):
            self._keep_precision_after(last)
        values = [made] if isinstance(made, Value) else made
        results = {}
        for user, (position, spec) in expected.items():
            if position >= len(values) or (value := values[position]) is None:
                raise Unsupported(f"its result {position} has no lowering")
            results[user] = value
            if (value.dtype, value.shape) != (spec.dtype, spec.shape):
                raise Unsupported(f"its lowering gives {value.spec}, where PyTorch gives {spec}")
        self._define(node, results)

    def call_library(self, node: Node) -> None:
        """Have PyTorch run `node` from inside the function."""
        if nodes.is_view(node) or nodes.reads_storage(node):
            raise Unsupported("it depends on how its operand is stored")
        expected = self._expected_results(node)
        tensors: list[SSAValue] = []
        sizes: list[Size] = []

        def encode(argument: Any) -> Argument:
            if isinstance(argument, list | tuple):
                return [*map(encode, argument)]
            if isinstance(argument, Node) and isinstance(example(argument), Tensor):
                tensors.append(self._as_traced(argument).ssa)
                return Reference("tensor", len(tensors) - 1)
            value = self._value(argument) if isinstance(argument, Node) else argument
            if isinstance(value, Expr):
                sizes.append(value)
                return Reference("size", len(sizes) - 1)
            if isinstance(value, torch.device):
                if value not in (self._specs.device, torch.device(self._specs.device.type)):
                    raise Unsupported(f"it names another device, {value}")
                return OWN_DEVICE
            return _constant(value)

        positions = [position for position, _ in expected.values()]
        call = LibraryCall(
            [*map(encode, node.args)],
            {name: encode(argument) for name, argument in node.kwargs.items()},
            None if node in expected else positions,
        )
        results = [self._specs.compact(example(user)) for user in expected]
        op = library_op(operator_of(node), call, tensors, results, sizes)
        with self._building(node):
            values = map(self._builder.wrap, self._builder.insert(op).results)
        self._define(node, dict(zip(expected, values, strict=True)))

    def assign(self, node: Node) -> None:
        """Express a `copy_` to one of the mutated inputs."""
        target, source = (self._argument("Tensor", x) for x in node.args[:2])
        if not isinstance(source, Value):
            raise Unsupported("it copies a number")
        with self._building(node):
            ref = self._ref(nodes.first_operand(node))
            ref.assign(source.cast(target.dtype).broadcast(target.shape))

    def check(self, node: Node) -> None:
        """Express an assertion on a tensor."""
        message: Any = node.args[1] if node.args[1:] else "the model's assertion failed"
        truth = self._as_traced(nodes.first_operand(node)).ssa
        op = library_op(ASSERT_OPERATOR, LibraryCall([Reference("tensor", 0), message]), [truth])
        with self._building(node):
            self._builder.insert(op)

    def add_gradient(self, node: Node) -> None:
        """Express a `nodes.gradient`."""
        ref = self._ref(nodes.first_operand(node)).ssa.owner
        assert isinstance(ref, ge.RefOp)
        operands = [self._argument("Tensor", x).ssa for x in node.args[1:]]
        self._builder.insert(ge.GradientOp.of(operands, variable=ref.variable))

    def add_barrier(self, node: Node) -> None:
        """Express a `nodes.barrier`."""
        value = self._as_traced(nodes.first_operand(node)).ssa
        with self._building(node):
            op = self._builder.insert(ge.OptimizationBarrierOp.of([value], [value.type]))
        self._define(node, {node: self._builder.wrap(op.result)})

    def finish(self, needed: Container[Node]) -> None:
        """Return the results that are `needed`, and drop the ops and inputs that nothing uses."""
        self.outputs = [node for node in self.results if node in needed]
        self._builder.finish(*map(self._as_traced, self.outputs))
        block = self.function.body.block
        self._builder.drop_dead_code()
        for node, argument in list(self._arguments.items()):
            if isinstance(argument, BlockArgument) and not argument.uses:
                block.erase_arg(argument)
                del self._arguments[node]
        self.function.arg_attrs = None
        self.function.update_function_type()

    def finish_standalone(self, outputs: Sequence[Node]) -> None:
        """Return all of a graph's results as dense tensors, and check the guards on its sizes."""
        build = self._builder
        values = [self._value(node) for node in outputs]
        if guards := self._specs.sizes.guards:
            build.insert(ge.RequireOp.of(guards=SizesAttr(guards)))
        tensors = []
        for value in values:
            if not isinstance(value, Value):
                dtype = DType.float64 if isinstance(value, float) else DType.int64
                value = build.full([], value, dtype)
            tensors.append(value)
        build.finish(*(x.transdata(None) for x in tensors))
        build.drop_dead_code()

    def _keep_precision_after(self, last: Operation | None) -> None:
        for op in takewhile(partial(is_not, last), reversed(self.function.body.block.ops)):
            if isinstance(op, ge.MatmulOp | ge.ConvolutionOp):
                op.keeps_precision = UnitAttr()

    def _draw(self) -> Value:
        """One seed serves the function. It is drawn at the start, so that it splits no fusion."""
        if self._seed is None:
            call = LibraryCall([1 << 62, []], {"device": OWN_DEVICE})
            op = library_op(SEED_OPERATOR, call, results=[TensorSpec(DType.int64, ())])
            Rewriter.insert_op(op, InsertPoint.at_start(self.function.body.block))
            self._seed = self._builder.wrap(op.results[0]).named("seed").ssa
        self._draws += 1
        return self._builder.wrap(self._seed) + (self._draws << 40)

    def _expected_results(self, node: Node) -> dict[Node, tuple[int, TensorSpec]]:
        if not isinstance(node.target, OpOverload) or schema(node.target).is_mutable:
            raise Unsupported("it is not a functional operator")
        if node.meta.get("unbacked_bindings"):
            raise Unsupported("a size depends on data")
        if node.kwargs.get("pin_memory"):
            raise Unsupported("it pins memory")
        if not (used := nodes.used_results(node)):
            raise Unsupported("it is run only for its effects")
        return {user: (at, self._specs.logical(example(user))) for user, at in used.items()}

    def _define(self, node: Node, results: dict[Node, Value]) -> None:
        for value in results.values():
            if not value.ssa.name_hint:
                value.named(name_of(node))
        self.results.update(results)

    def _as_traced(self, node: Node) -> Value:
        """A tensor in the layout that PyTorch expects it in."""
        value = self._value(node)
        assert isinstance(value, Value)
        if value.spec == self._specs.exact(example(node)) and node in self._arguments:
            return value
        with self._building(node):
            return value.transdata(self._specs.compact(example(node)).layout)

    @contextmanager
    def _building(self, node: Node) -> Iterator[None]:
        """Ops get the location of `node`, and one that does not verify makes it unsupported."""
        outer = self._builder.location
        self._builder.location = location_of(node)
        try:
            yield
        except Error as error:
            raise Unsupported(error.message) from None
        finally:
            self._builder.location = outer

    def _argument(self, kind: str, argument: Any) -> Any:
        """An operator's argument as a lowering takes it. `kind` is its type in the schema."""
        if isinstance(argument, list | tuple):
            return [self._argument(kind, item) for item in argument]
        if isinstance(argument, complex):
            raise Unsupported("complex numbers are not supported")
        value = self._value(argument) if isinstance(argument, Node) else argument
        if isinstance(value, Value) and "Tensor" not in kind and "number" not in kind:
            raise Unsupported(f"the argument {example(argument)} is not a size")
        return value

    def _value(self, node: Node) -> Value | Size | float:
        traced = example(node)
        if self._specs.sizes.is_standalone and isinstance(traced, SymBool | SymFloat | SymInt):
            return compute_number(self._builder, self._specs.sizes, traced)
        if node.target is nodes.aten.copy_.default:
            return self._value(nodes.first_operand(node))
        if node not in self.results and nodes.producer(node) in self._views:
            self.lower(nodes.producer(node))
        if node in self.results:
            return self.results[node]
        if nodes.VARIABLE in node.meta:
            return self._ref(node).read()
        if isinstance(traced, int | float):
            return traced
        if isinstance(traced, SymInt):
            with suppress(Unsupported):
                return self._specs.sizes.of_number(traced)
        self.declare(node)
        if node in self._mutated:
            return self._ref(node).read().named(name_of(node))
        return self._builder.wrap(self._arguments[node])

    def _input_spec(self, node: Node) -> TensorSpec:
        """The glue brings numbers and the host's scalars to the device."""
        traced = example(node)
        if type(traced) in NUMBER_DTYPES:
            return TensorSpec(NUMBER_DTYPES[type(traced)], ())
        if self._specs.is_host_scalar(traced) and node not in self._mutated:
            return TensorSpec(element_type(traced.dtype), ())
        return self._specs.exact(traced)

    def _ref(self, node: Node) -> Ref:
        if nodes.VARIABLE not in node.meta:
            return Ref(self._builder, self._arguments[node])
        tensor = example(node)
        return self._builder.variable(
            node.meta[nodes.VARIABLE], element_type(tensor.dtype), tensor.shape
        )


def library_op(
    operator: str,
    call: LibraryCall,
    tensors: Sequence[SSAValue] = (),
    results: Sequence[TensorSpec] = (),
    sizes: Sequence[Size] = (),
) -> ge.LibraryOp:
    """The references in `call` are positions among `tensors` and `sizes`."""
    return ge.LibraryOp.of(
        tensors,
        [*map(tensor_type, results)],
        operator=StringAttr(operator),
        arguments=StringAttr(call.to_json()),
        sizes=SizesAttr(tuple(sizes)) if sizes else None,
    )


def _constant(value: object) -> Argument:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Reference("torch", str(value).removeprefix("torch."))
    raise Unsupported("an argument is neither a tensor, a size nor a constant")
