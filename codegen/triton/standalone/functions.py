"""Python functions around the tasks: they check inputs, and convert variables."""

from collections.abc import Mapping, Sequence
from textwrap import indent

from xdsl.dialects import func
from xdsl.ir import Operation

from transroad.codegen.triton.standalone.tasks import ModuleNames, TaskWriter
from transroad.codegen.triton.standalone.tensors import described
from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.names import input_names, output_names
from transroad.dialects.stages import assigned_variables, callee_names
from transroad.dialects.syntax import where
from transroad.support.encoding import part_names
from transroad.support.errors import Error
from transroad.support.index import substitute
from transroad.support.layout import TensorSpec


def definition(name: str, parameters: Sequence[str], lines: Sequence[str]) -> str:
    return f"def {name}({', '.join(parameters)}):\n" + indent("\n".join(lines), "    ")


def inner_function(function: func.FuncOp, names: ModuleNames) -> str:
    """One that only other functions call, with buffers that fit and with its symbols."""
    writer = TaskWriter(function, names)
    parameters = ["device", "stored", *writer.values.values()]
    parameters += [writer.spelling.symbols[x] for x in writer.conditions.limits]
    results = writer.write_body()
    name = names.functions[function.sym_name.data]
    return definition(name, parameters, [*writer.lines, f"return {results}"])


class EntryWriter(TaskWriter):
    """What it writes to, it first copies. So a call that fails leaves all as it was."""

    def __init__(self, function: func.FuncOp, names: ModuleNames, fillers: Mapping[str, str]):
        """`fillers` has the functions that refresh derived variables and encode quantized ones."""
        self._inputs = input_names(function)
        super().__init__(function, names, self._inputs)
        self._fillers, self._write_backs = fillers, list[str]()
        self._literals = {x.input.data: x for x in self.module.ops if isinstance(x, ge.LiteralOp)}

    def source(self) -> str:
        pairs = zip(self._inputs, self.function.args, strict=True)
        given = [self.values[x] for name, x in pairs if name not in self._literals]
        self._describe()
        self.lines.append("variables, stored = {} if variables is None else variables, {}")
        self.lines.append(f"device = _device_of({', '.join([*given, '*variables.values()'])})")
        self._solve()
        self._take_inputs()
        self._take_variables()
        results = self.write_body()
        lines = [*self.lines, *self._write_backs, f"return {results}"]
        name = self._names.functions[self.function.sym_name.data]
        return definition(name, [*given, "*", "variables=None"], lines)

    def _describe(self) -> None:
        types = self.function.function_type
        for title, names, side in (
            ("Takes", self._inputs, types.inputs),
            ("Gives", output_names(self.function), types.outputs),
        ):
            pairs = (x for x in zip(names, side, strict=True) if x[0] not in self._literals)
            self.lines += [f"# {title} {name!r}: {described(spec_of(x))}" for name, x in pairs]

    def _solve(self) -> None:
        spelling, solved = self.spelling, {x.symbol for x in self.conditions.equations}
        for symbol in self.conditions.limits.keys() - solved:
            hint = "give some input an axis of just that size"
            raise Error(f"the inputs do not decide {symbol}", where=where(self.function), hint=hint)
        for x in self.conditions.equations:
            tensor, rank = (
                self.values[self.function.args[x.position]],
                len(self.conditions.parameters[x.position].shape),
            )
            message = f"input {self._inputs[x.position]!r} must have {rank} axes"
            self.lines.append(f"_require({tensor}.ndim == {rank}, {message!r})")
            seen = f"{tensor}.stride({x.axis})" if x.is_stride else f"{tensor}.shape[{x.axis}]"
            base, after = (substitute(x.size, {x.symbol: n}) for n in (0, 1))
            seen = f"({seen} - ({spelling.size(base)}))" if base != 0 else seen
            step = "" if after - base == 1 else f" // (({spelling.size(after - base)}) or 1)"
            self.lines.append(f"{spelling.symbols[x.symbol]} = {seen}{step}")
            self.require_range(x.symbol)

    def _take_inputs(self) -> None:
        spelling = self.spelling
        for name, x, parameter in zip(
            self._inputs, self.function.args, self.conditions.parameters, strict=True
        ):
            own, spec = self.values[x], parameter.spec
            given = self._data(self._literals[name]) if name in self._literals else own
            checked = f"_checked({f'input {name!r}'!r}, {given}, {spelling.form(spec)})"
            if parameter.is_mutated:
                self.values[x] = self.namespace.fresh(f"new_{own}")
                self._write_backs.append(f"{own}.detach().copy_({self.values[x]})")
            self.lines.append(
                f"{self.values[x]} = {spelling.laid_out(checked, spec, parameter.is_mutated)}"
            )

    def _take_variables(self) -> None:
        module, spelling = self.module, self.spelling
        declared, assigned = ge.declared_variables(module), assigned_variables(module)
        used = {op.variable_name for op in self._reachable() if isinstance(op, ge.RefOp)}
        derived = {x: op for x, op in ge.derived_variables(module).items() if x in used}
        used |= {source for op in derived.values() for source in op.source_names}
        logical: dict[str, str] = {}
        for name, record in ge.encoded_variables(module).items():
            if record.no_master and not assigned.isdisjoint(part_names(name)):
                message = f"standalone source cannot assign {name!r}, which has no master"
                raise Error(message, where=where(record), hint="remove no_master")
            parts = {x: self.namespace.fresh(x.rpartition(":")[2]) for x in part_names(name)}
            value = f"{self._declared(name, spec_of(record.declared))}.contiguous()"
            self.lines.append(
                f"{', '.join(parts.values())} = {self._fillers[name]}(device, stored, {value})"
            )
            logical |= parts
        for name, op in declared.items():
            if name in used:
                spec, slot = spec_of(op.type).laid_out(None), f"stored[{name!r}]"
                value = logical.get(name) or self._declared(name, spec)
                self.lines.append(
                    f"{slot} = {spelling.stored(value, op.steps, op.stored, name in assigned)}"
                )
                if name in assigned and name not in logical:
                    new = spelling.logical(slot, op.steps, op.stored, spec)
                    self._write_backs.append(f"variables[{name!r}].detach().copy_({new})")
        for name, own in derived.items():
            buffers = ", ".join(f"stored[{x!r}]" for x in (*own.source_names, name))
            self.lines.append(f"stored[{name!r}] = {spelling.empty(own.stored)}")
            self.lines.append(f"{self._fillers[name]}(device, stored, {buffers})")

    def _reachable(self) -> list[Operation]:
        functions = {x.sym_name.data: x for x in self.module.ops if isinstance(x, func.FuncOp)}
        found = [self.function]
        for function in found:
            found += [functions[name] for name in callee_names(function)]
        return [op for function in found for op in function.walk()]

    def _declared(self, name: str, spec: TensorSpec) -> str:
        """A buffer with a first value need not be given. It is then added to `variables`."""
        for op in self.module.ops:
            if isinstance(op, ge.InitializerOp) and op.variable_name == name:
                self.lines.append(f"if {name!r} not in variables:")
                self.lines.append(f"    variables[{name!r}] = {self._data(op)}")
        return f"_variable(variables, {name!r}, {self.spelling.form(spec)})"

    def _data(self, op: ge.DataOp) -> str:
        spec = spec_of(op.type)
        if op.elements is None or not op.elements.data:
            return f"{self.spelling.empty(spec)}.zero_()"
        return f"_data({op.elements.data.hex()!r}, {self.spelling.form(spec)}, device)"
