"""A run of nodes that becomes one ge function."""

import operator
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import GraphModule, Node
from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr, UnitAttr
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import SizesAttr, tensor_type
from transroad.dialects.ge.builder import Ref, Value
from transroad.dialects.ge.graph import GraphBuilder
from transroad.dialects.verify import sizes_of
from transroad.frontends.randomness import Draws
from transroad.frontends.torch import internals, nodes
from transroad.frontends.torch.capture.autocast import has_autocast_off
from transroad.frontends.torch.importing.control import HIGHER_ORDER, nested_graph
from transroad.frontends.torch.importing.numbers import compute_number
from transroad.frontends.torch.internals import OpOverload, pytree, schema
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
        self._draws = Draws(self._builder)
        specs.sizes.start_function(self._builder)
        self.bound = specs.sizes.bound
        """The sizes that it reads from data. Each is the length of one of its last results."""
        self._depth = 0

    @property
    def function(self) -> func.FuncOp:
        return self._builder.function

    @property
    def _block(self) -> Block:
        return self._builder.point.insertion_point.block

    @property
    def inputs(self) -> list[Node]:
        return list(self._arguments)

    @property
    def variables(self) -> dict[str, ge.VariableOp]:
        return ge.declared_variables(self._builder.module)

    @property
    def symbols(self) -> list[str]:
        used = variables(*(size for op in self.function.walk() for size in sizes_of(op)))
        return sorted(used | ge.bound_symbols(self.function))

    @property
    def is_empty(self) -> bool:
        return len(self.function.body.ops) == 1 and not self.outputs

    def declare(self, node: Node) -> None:
        """Makes it an input."""
        if self._depth:
            raise Unsupported("a branch or a loop has a constant or a number of its own")
        if self._specs.sizes.reads_bound(example(node)):
            raise Unsupported("it needs a number that Python computes from data")
        if node not in self._arguments:
            spec = self._input_spec(node)
            declare = self._builder.mutable_input if node in self._mutated else self._builder.input
            self._arguments[node] = declare(name_of(node), spec.dtype, spec.shape, spec.layout).ssa

    def lower(self, node: Node) -> None:
        """Express `node` in ge ops."""
        if (lowering := LOWERINGS.get(operator_of(node))) is None:
            raise Unsupported("it has no lowering")
        self._check_functional(node)
        arguments = [self._argument(*pair) for pair in nodes.schema_arguments(node)]
        last = self._block.last_op
        with self._building(node):
            made = lowering(Call(node, self._builder, self._specs, self._draws), *arguments)
        if has_autocast_off(node):
            self._keep_precision_after(last)
        self._define_checked(node, [made] if isinstance(made, Value) else made)

    def lower_item(self, node: Node) -> None:
        """Express the `item()` of an integer that is known not to be negative."""
        value = self._value(nodes.first_operand(node))
        if not isinstance(example(node), SymInt) or not isinstance(value, Value):
            raise Unsupported("it is no size")
        with self._building(node):
            self._specs.sizes.bind(value, example(node))

    def check_sizes(self, node: Node) -> None:
        """Express an `_assert_scalar`."""
        with self._building(node):
            condition = self._specs.sizes.expression(example(nodes.first_operand(node)))
            self._specs.sizes.check_condition(condition)

    def lower_higher_order(self, node: Node, place: Callable[[Node], None]) -> None:
        """Express a branch or a loop. `place` takes each node of a nested graph."""

        def body(gm: GraphModule, *operands: Any) -> list[Value]:
            inputs = gm.graph.find_nodes(op="placeholder")
            self.results.update(zip(inputs, operands, strict=True))
            for inner in filter(nodes.is_work, gm.graph.nodes):
                place(inner)
            outputs = pytree.tree_leaves(gm.graph.output_node().args)
            return [self._tensor(x) for x in outputs]

        def argument(x: Any) -> Any:
            return partial(body, gm) if (gm := nested_graph(x)) else self._argument("Tensor", x)

        arguments = [*map(argument, node.args)]
        self._depth += 1
        try:
            with self._building(node):
                made = HIGHER_ORDER[operator_of(node)](self._builder, self._draws, *arguments)
        finally:
            self._depth -= 1
        self._define_checked(node, made)

    def _tensor(self, node: object) -> Value:
        if not isinstance(node, Node) or not isinstance(value := self._value(node), Value):
            raise Unsupported("a branch or a loop gives something that is no tensor")
        return value

    def _define_checked(self, node: Node, values: Sequence[Value | None]) -> None:
        results = {}
        for user, (position, spec) in self._expected_results(node).items():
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
        self._check_functional(node)
        if node.meta.get("unbacked_bindings"):
            raise Unsupported("a size depends on data")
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
        results = [*map(self._as_traced, self.outputs)]
        lengths = map(self._specs.sizes.of_expression, self.bound)
        self._builder.finish(
            *results, *(self._builder.full([n, 0], 0, DType.bool) for n in lengths)
        )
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
        for op in takewhile(partial(operator.is_not, last), reversed(self._block.ops)):
            for inner in op.walk():
                if isinstance(inner, ge.MatmulOp | ge.ConvolutionOp):
                    inner.keeps_precision = UnitAttr()

    def _check_functional(self, node: Node) -> None:
        if not isinstance(node.target, OpOverload) or schema(node.target).is_mutable:
            raise Unsupported("it is not a functional operator")
        if node.kwargs.get("pin_memory"):
            raise Unsupported("it pins memory")
        if not nodes.used_results(node):
            raise Unsupported("it is run only for its effects")
        if not node.meta.get("unbacked_bindings"):
            self._expected_results(node)  # a lowering takes it for granted that it can have them

    def _expected_results(self, node: Node) -> dict[Node, tuple[int, TensorSpec]]:
        used = nodes.used_results(node)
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
        if self._depth and node.op == "get_attr" and (known := _one_number(node)) is not None:
            return self._builder.full(
                known.shape, internals.item_of(known), element_type(known.dtype)
            )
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
    name: str,
    call: LibraryCall,
    tensors: Sequence[SSAValue] = (),
    results: Sequence[TensorSpec] = (),
    sizes: Sequence[Size] = (),
) -> ge.LibraryOp:
    """The references in `call` are positions among `tensors` and `sizes`."""
    return ge.LibraryOp.of(
        tensors,
        [*map(tensor_type, results)],
        operator=StringAttr(name),
        arguments=StringAttr(call.to_json()),
        sizes=SizesAttr(tuple(sizes)) if sizes else None,
    )


def _one_number(node: Node) -> Tensor | None:
    found = operator.attrgetter(str(node.target))(node.graph.owning_module)
    return found if type(found) is Tensor and found.numel() == 1 else None


def _constant(value: object) -> Argument:
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Reference("torch", str(value).removeprefix("torch."))
    raise Unsupported("an argument is neither a tensor, a size nor a constant")
