"""Builds a whole module: its symbols, variables, inputs and outputs."""

from collections.abc import Callable, Sequence
from itertools import count

from xdsl import builder as xdsl_builder
from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr, SymbolRefAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import RefType, tensor_type
from transroad.dialects.ge import control_flow
from transroad.dialects.ge.builder import Builder, Ref, Value, checked
from transroad.dialects.ge.control_flow import Values
from transroad.dialects.ge.layers import LayerBuilder
from transroad.dialects.syntax import number, set_hint
from transroad.support.dtypes import DType, as_dtype
from transroad.support.errors import Error
from transroad.support.formats import named_tiling
from transroad.support.index import Expr, Size, var
from transroad.support.layout import Layout, TensorSpec

NAME = "ge.name"
"""An attribute of a function's argument or result: what callers call it."""


class Declarations:
    """Adds symbols and variables to a module that has a function, each once."""

    def __init__(self, module: ModuleOp):
        first = next(op for op in module.ops if isinstance(op, func.FuncOp))
        self._build = Builder(xdsl_builder.Builder(InsertPoint.before(first)))
        self._symbols, self.variables = ge.symbols(module), ge.declared_variables(module)

    def symbol(self, name: str, typical: int, least: int, most: int | None) -> Expr:
        if name not in self._symbols:
            op = ge.SymbolOp.of(
                symbol=StringAttr(name),
                least=number(least) if least else None,
                most=None if most is None else number(most),
                typical=number(typical),
            )
            self._symbols[name] = self._build.insert(op)
        return var(name)

    def free_symbol(self, stem: str) -> str:
        names = (f"{stem}{number or ''}" for number in count())
        return next(name for name in names if name not in self._symbols)

    def declare(self, name: str, spec: TensorSpec) -> ge.VariableOp:
        type = tensor_type(spec)
        if name not in self.variables:
            declaration = ge.VariableOp.of(sym_name=StringAttr(name), type=type)
            self.variables[name] = self._build.insert(declaration)
        if (declared := self.variables[name].type) != type:
            raise Error(f"variable {name!r} is {declared}, not {type}", hint="choose another name")
        return self.variables[name]

    def variable(self, build: Builder, name: str, spec: TensorSpec) -> Ref:
        """A ref to it, where `build` stands."""
        type = self.declare(name, spec).type
        ref = build.insert(ge.RefOp.of([], [RefType(type)], variable=SymbolRefAttr(name))).result
        set_hint(ref, name.rpartition(".")[2])
        return Ref(build, ref)


class GraphBuilder(LayerBuilder):
    """Adds the function `name` to `module`, or to a new one."""

    def __init__(self, name: str = "main", module: ModuleOp | None = None):
        self.module = module or ModuleOp([])
        self.function = func.FuncOp(name, ((), ()))
        self.module.body.block.add_op(self.function)
        super().__init__(xdsl_builder.Builder(InsertPoint.at_end(self.function.body.block)))
        self._declarations = Declarations(self.module)
        self._input_names: list[str] = []

    def symbol(self, name: str, typical: int, least: int = 0, most: int | None = None) -> Expr:
        """A size that is known only at run time."""
        return self._declarations.symbol(name, typical, least, most)

    def input(
        self, name: str, dtype: object, shape: Sequence[Size], layout: Layout | str = None
    ) -> Value:
        """An argument that the graph only reads."""
        spec = _spec(dtype, shape, layout)
        return self.wrap(self._argument(name, tensor_type(spec)))

    def mutable_input(
        self, name: str, dtype: object, shape: Sequence[Size], layout: Layout | str = None
    ) -> Ref:
        """An argument that the graph may assign."""
        spec = _spec(dtype, shape, layout)
        return Ref(self, self._argument(name, RefType(tensor_type(spec))))

    def _argument(self, name: str, type: Attribute) -> SSAValue:
        block = self.function.body.block
        argument = block.insert_arg(type, len(block.args))
        set_hint(argument, name)
        self._input_names.append(name)
        return argument

    def variable(self, name: str, dtype: object, shape: Sequence[int]) -> Ref:
        """Declares the variable, unless it is declared already."""
        return self._declarations.variable(self, name, _spec(dtype, shape, None))

    def cond(
        self, condition: Value, if_true: Callable[[], Values], if_false: Callable[[], Values]
    ) -> list[Value]:
        """Runs what one of the two functions builds. Each gives a list of values, shaped alike."""
        return control_flow.cond(condition, if_true, if_false)

    def while_loop(
        self, test: Callable[..., Value], body: Callable[..., Values], initial: Values
    ) -> list[Value]:
        """While `test(*values)` holds, `values = body(*values)`. They keep their shapes."""
        return control_flow.while_loop(self, test, body, initial)

    def scan(
        self, length: Size, initial: Values, step: control_flow.Step, reverse: bool = False
    ) -> tuple[list[Value], list[Value]]:
        """`state, rows = step(position, state)` so often. Gives the state and stacked rows."""
        return control_flow.scan(self, length, initial, step, reverse)

    def bind(self, value: Value, typical: int, name: str = "n") -> Expr:
        """A size that is the one element of an integer tensor. It may be 0."""
        if checked(value).dtype.is_float or value.spec.numel != 1:
            raise Error(f"{value.spec} is no size", hint="give one integer, as sum() does")
        name = self._declarations.free_symbol(name)
        size, scalar = self.symbol(name, typical), value.cast(DType.int64).reshape([])
        self.insert(ge.BindOp.of([scalar.ssa], symbol=StringAttr(name)))
        return size

    def finish(self, *outputs: Value, **named: Value) -> ModuleOp:
        """Makes these values the results, and gives the module."""
        self.point.insert(func.ReturnOp(*(checked(x).ssa for x in (*outputs, *named.values()))))
        self.function.update_function_type()
        arguments = self.function.body.block.args
        if [x.name_hint for x in arguments] != self._input_names:
            self.function.arg_attrs = name_attributes(self._input_names)
        if named:
            self.function.res_attrs = name_attributes([*[None] * len(outputs), *named])
        return self.module

    def drop_dead_code(self) -> None:
        """Removes the computations and reads that nothing uses."""
        for op in reversed(list(self.function.body.walk())):
            is_pure = isinstance(
                op, ge.PureOp | ge.AttentionOp | ge.ArgsortOp | ge.ReadOp | ge.RefOp
            )
            if is_pure and not any(result.uses for result in op.results):
                Rewriter.erase_op(op)


def name_attributes(names: Sequence[str | None]) -> ArrayAttr[DictionaryAttr]:
    return ArrayAttr(DictionaryAttr({} if x is None else {NAME: StringAttr(x)}) for x in names)


def _spec(dtype: object, shape: Sequence[Size], layout: Layout | str) -> TensorSpec:
    if not isinstance(shape, Sequence) or not all(
        isinstance(n, Expr) or (isinstance(n, int) and n >= 0) for n in shape
    ):
        raise Error(f"{shape} is not a shape", hint="list sizes from 0 up, and symbols")
    if isinstance(layout, str):
        layout = named_tiling(layout, len(shape), as_dtype(dtype))
    return TensorSpec(as_dtype(dtype), tuple(shape)).laid_out(layout)
