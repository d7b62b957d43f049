"""Tells how far through the pipeline a module is, and what holds at every stage."""

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Operation, SSAValue

from transroad.dialects import ge, task

TARGET = "ge.target"
"""An attribute of a module: the name of the target that it is compiled for."""
SETTINGS_FUNCTION = "settings"
"""The host function that gives a row of the optimizer's settings for each group."""


def target_of(module: ModuleOp) -> str | None:
    name = module.attributes.get(TARGET)
    return name.data if isinstance(name, StringAttr) else None


def first_decision(module: ModuleOp) -> Operation | None:
    """An op that says what a Session decides itself for a plain graph, such as a road."""
    quantized = (x for x in ge.declared_variables(module).values() if x.precision or x.encoding)
    return next(quantized, None) or first_of_a_plan(module)


def first_of_a_plan(module: ModuleOp) -> Operation | None:
    """An op that shows that the passes which choose layouts and storage have had their turn."""
    for op in module.walk():
        if isinstance(op, ge.VariableOp) and op.road:
            return op
        if isinstance(op, ge.DerivedOp | ge.EncodedOp) or op.name.startswith(("kernel.", "task.")):
            return op
    return None


def is_of_a_step(op: Operation) -> bool:
    """Whether it needs an optimizer, for a gradient or for its settings."""
    if isinstance(op, ge.HostOp | task.HostCallOp):
        return op.function.data == SETTINGS_FUNCTION
    return isinstance(op, ge.GradientOp)


def has_tasks(module: ModuleOp) -> bool:
    """Whether `lower-to-tasks` has run. Control tasks come before it."""
    tasks = (op for op in module.walk() if isinstance(op, task.TaskOp | task.SegmentOp))
    return any(not isinstance(op, task.ControlTaskOp) for op in tasks)


def entry_points(module: ModuleOp) -> list[func.FuncOp]:
    """The functions that no other calls."""
    functions = [op for op in module.ops if isinstance(op, func.FuncOp) and op.body.blocks]
    called = {name for function in functions for name in callee_names(function)}
    return [op for op in functions if op.sym_name.data not in called]


def callee_names(function: func.FuncOp) -> list[str]:
    ops = function.body.block.ops
    names = [op.callee_name for op in ops if isinstance(op, ge.LayerCallOp)]
    return names + [name for op in ops if isinstance(op, task.ControlTaskOp) for name in op.callees]


def assigned_variables(module: ModuleOp) -> set[str]:
    refs: list[SSAValue] = []
    for op in module.walk():
        if isinstance(op, ge.AssignOp):
            refs.append(op.ref)
        elif isinstance(op, task.TaskOp):
            refs += op.writes
    return {name for name in map(ge.variable_of, refs) if name is not None}
