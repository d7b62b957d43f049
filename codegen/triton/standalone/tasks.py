"""A function's tasks as lines of Python. They run in program order, on the current stream."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from transroad.codegen.triton.standalone.tensors import Spelling, as_tuple
from transroad.codegen.triton.writer import Namespace
from transroad.dialects import ge, kernel, task
from transroad.dialects.attributes import spec_of
from transroad.dialects.safety import guards_of
from transroad.dialects.signature import Preconditions
from transroad.dialects.syntax import where
from transroad.support.errors import Error
from transroad.support.index import Size, variables
from transroad.support.library_call import LibraryCall, Reference

LOCALS = ("device", "variables", "stored", "status", "faults")
_NO_WORK = task.ArenaOp | task.DeallocOp | task.EventOp | task.BarrierOp


@dataclass(frozen=True)
class ModuleNames:
    """What a module's parts are called in Python."""

    module: ModuleOp
    reserved: Sequence[str]
    launchers: Mapping[str, str]
    functions: Mapping[str, str]


class _Verbatim(str):
    """It is no string to `repr`."""

    def __repr__(self) -> str:
        return str(self)


class TaskWriter:
    def __init__(self, function: func.FuncOp, names: ModuleNames, inputs: Sequence[str] = ()):
        self.function, self.module, self._names = function, names.module, names
        self.namespace = Namespace([*names.reserved, *LOCALS])
        hints = inputs or [x.name_hint or "buffer" for x in function.args]
        self.values: dict[SSAValue, str] = {
            x: self.namespace.fresh(hint) for x, hint in zip(function.args, hints, strict=True)
        }
        self.spelling = Spelling({x: self.namespace.fresh(x) for x in ge.symbols(self.module)})
        self.conditions = Preconditions(function, self.module)
        self._kernels = kernel.kernels(self.module)
        self.lines: list[str] = []
        self._is_unchecked = False

    def require(self, guards: Iterable[Size]) -> None:
        for guard in dict.fromkeys(guards):
            message = f"the sizes do not fit: {guard} must not be negative"
            self.lines.append(f"_require({self.spelling.size(guard)} >= 0, {message!r})")

    def require_range(self, symbol: str) -> None:
        (least, most), name = ge.symbols(self.module)[symbol].limits, self.spelling.symbols[symbol]
        test = f"{least} <= {name}" + ("" if most is None else f" <= {most}")
        self.lines.append(f"_require({test}, {f'expected {test}'!r})")

    def write_body(self) -> str:
        """Gives its results."""
        runs = (
            x.body.ops if isinstance(x, task.SegmentOp) else [x] for x in self.function.body.ops
        )
        *ops, end = (op for run in runs for op in run if not isinstance(op, _NO_WORK))
        last_users = {value: op for op in (*ops, end) for value in op.operands}
        self.require(guard for guard, _ in self.conditions.guards)
        for op in ops:
            if isinstance(op, task.TaskOp):
                self._allocate(op.operands)
            self._write(op)
            dead = (x for x in dict.fromkeys(op.operands) if last_users[x] is op)
            if names := [self.values[x] for x in dead if isinstance(x.owner, task.AllocOp)]:
                self.lines.append(f"del {', '.join(names)}")
        self._allocate(end.operands)
        self._raise_faults()
        return as_tuple(self.values[x] for x in end.operands)

    def _allocate(self, buffers: Iterable[SSAValue]) -> None:
        """At the first use, and from PyTorch's allocator, which takes the arena's place."""
        for x in buffers:
            if x not in self.values:
                self.values[x] = self.namespace.fresh(x.name_hint or "buffer")
                self.lines.append(f"{self.values[x]} = {self.spelling.empty(spec_of(x))}")

    def _write(self, op: Operation) -> None:
        if isinstance(op, task.TaskOp) and not isinstance(op, task.LaunchOp):
            self._raise_faults()
        buffers = [self.values[x] for x in op.operands]
        match op:
            case task.AllocOp() | task.FenceTaskOp():
                pass
            case ge.RefOp():
                self.values[op.result] = f"stored[{op.variable_name!r}]"
            case ge.RequireOp():
                self.require(
                    x for x in op.guards.data if variables(x) - self.conditions.limits.keys()
                )
            case task.StatusOp():
                self._declare_status(op.words.value.data)
            case task.LaunchOp():
                status = [] if op.status is None else [f"status[{op.status.value.data}:]"]
                self._is_unchecked |= bool(status)
                self._require_safe(op)
                sizes = map(self.spelling.size, op.sizes.data if op.sizes else ())
                launcher = self._names.launchers[op.callee.root_reference.data]
                self.lines.append(f"{launcher}({', '.join([*buffers, *status, *sizes])})")
            case task.CopyOp():
                self.lines.append(f"{buffers[1]}.copy_({buffers[0]})")
            case task.LibraryCallOp():
                self._call_library(op, buffers)
            case task.BindTaskOp():
                self.lines.append(f"{self.spelling.symbols[op.symbol.data]} = int({buffers[0]})")
                self.require_range(op.symbol.data)
            case task.IfTaskOp():
                first, second = (
                    self._call(x.root_reference.data, buffers[1:])
                    for x in (op.callee, op.otherwise)
                )
                self.lines += [f"if {buffers[0]}:", f"    {first}", "else:", f"    {second}"]
            case task.WhileTaskOp():
                body = self._call(op.callee.root_reference.data, buffers)
                self.lines += [f"while {buffers[len(op.reads)]}:", f"    {body}"]
            case task.CallTaskOp():
                self.values |= {
                    x: self.namespace.fresh(x.name_hint or "result") for x in op.results
                }
                results = ", ".join(self.values[x] for x in op.results)
                self.lines.append(
                    f"[{results}] = {self._call(op.callee.root_reference.data, buffers)}"
                )
            case _:
                hint = "print a graph that calls no host function and no other rank"
                raise Error(f"{op.name} has no standalone source", where=where(op), hint=hint)

    def _require_safe(self, op: task.LaunchOp) -> None:
        callee = self._kernels[op.callee.root_reference.data]
        if callee.checked and (guards := guards_of(op, callee, ge.size_hints(self.module))):
            test = " and ".join(f"{self.spelling.size(x)} >= 0" for x in guards)
            message = (
                f"{op.callee} is not proved safe at these sizes: make them the typical ones, "
                "or print the module from IR that has no kernels yet"
            )
            self.lines.append(f"_require({test}, {message!r})")

    def _call(self, name: str, buffers: Sequence[str]) -> str:
        callee = next(
            x for x in self.module.ops if isinstance(x, func.FuncOp) and x.sym_name.data == name
        )
        symbols = (self.spelling.symbols[x] for x in Preconditions(callee, self.module).limits)
        return (
            f"{self._names.functions[name]}({', '.join(['device', 'stored', *buffers, *symbols])})"
        )

    def _declare_status(self, words: int) -> None:
        faults = {}
        for op in self.function.walk():
            if isinstance(op, task.LaunchOp) and op.status is not None:
                checks = self._kernels[op.callee.root_reference.data].find(kernel.CheckOp)
                faults[op.status.value.data] = [check.fault.data for check in checks]
        self.lines.append(f"status = torch.zeros({words}, dtype=torch.int32, device=device)")
        self.lines.append(f"faults = {[faults[word] for word in range(words)]}")

    def _raise_faults(self) -> None:
        if self._is_unchecked:
            self.lines.append("_raise_faults(status, faults)")
        self._is_unchecked = False

    def _call_library(self, op: task.LibraryCallOp, buffers: Sequence[str]) -> None:
        def resolve(reference: Reference) -> _Verbatim:
            if isinstance(key := reference.key, int):
                sizes = map(self.spelling.size, op.sizes.data if op.sizes else ())
                return _Verbatim((buffers if reference.kind == "tensor" else [*sizes])[key])
            return _Verbatim("device" if reference.kind == "device" else f"vars(torch)[{key!r}]")

        def spelt(argument: object) -> str:
            if isinstance(argument, list):
                return f"[{', '.join(map(spelt, argument))}]"
            is_word = isinstance(argument, float) and repr(argument)[-1].isalpha()
            return f"float('{argument}')" if is_word else repr(argument)

        call = LibraryCall.from_json(op.arguments.data)
        args, kwargs = call.bind(resolve)
        named = ", ".join(f"{name!r}: {spelt(x)}" for name, x in kwargs.items())
        arguments = ", ".join([*map(spelt, args), *([f"**{{{named}}}"] if named else [])])
        result = f"_operator({op.operator.data!r})({arguments})"
        positions = "" if call.results is None else f", {call.results}"
        self.lines.append(f"_write({as_tuple(buffers[len(op.reads) :])}, {result}{positions})")
