"""A graph's trace as IR that needs only its weights to run."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr
from xdsl.rewriter import Rewriter

from transroad.dialects import ge
from transroad.dialects.stages import first_decision
from transroad.engine.loader import Loader
from transroad.frontends.embedding import add_initializers, self_contained
from transroad.frontends.source import Trace
from transroad.runtime.variables.store import Store
from transroad.runtime.variables.variable import Role, StoredVariable
from transroad.transforms.calls import inline, inline_unlike_calls
from transroad.transforms.variables.storage import constrain


def exported(
    trace: Trace, variables: Mapping[str, StoredVariable], prefix: str | None, loader: Loader
) -> ModuleOp:
    """The trace is standalone. `variables` go by its own names, which follow `prefix`."""
    module = self_contained(trace)
    used = {x: variables[x] for x in ge.declared_variables(module) if x in variables}
    first_names, needed = dict[StoredVariable, str](), {*used.values()}
    for own, variable in variables.items():  # of tied names the first, which checkpoints keep
        if variable in needed:
            first_names.setdefault(variable, variable.name if prefix is None else prefix + own)
    if first_decision(module):  # its derived variables and parts are named after their sources
        first_names = {variable: own for own, variable in used.items()}
    else:
        _rename(module, {own: first_names[variable] for own, variable in used.items()}, prefix)
        with loader.lock:
            _mark_precisions(module, first_names, loader)
    written = {variables[name] for name in trace.assigned}
    add_initializers(module, _first_values(loader.store, first_names, written))
    return module


def _rename(module: ModuleOp, names: Mapping[str, str], prefix: str | None) -> None:
    """Tied variables become one."""
    if any(new != (prefix or "") + old for old, new in names.items()):
        inline(module, ge.calls_in(module))
    declared: set[str] = set()
    for op in list(module.walk()):
        if isinstance(op, ge.VariableOp):
            op.sym_name = StringAttr(name := names[op.sym_name.data])
            if name in declared:
                Rewriter.erase_op(op)
            declared.add(name)
        elif isinstance(op, ge.RefOp | ge.GradientOp):
            op.variable = SymbolRefAttr(names[op.variable_name])
        elif isinstance(op, ge.LayerCallOp):
            op.replacing, op.by = (
                StringAttr((prefix or "") + x.data) for x in (op.replacing, op.by)
            )


def _mark_precisions(module: ModuleOp, names: Mapping[StoredVariable, str], loader: Loader) -> None:
    """Without them it would be another program. How variables lie in memory is left open."""
    constraints = loader.constraints(names.values(), {name: x for x, name in names.items()})
    constrain(
        module, {name: replace(x, held=(), is_fixed=False) for name, x in constraints.items()}
    )
    inline_unlike_calls(module)


def _first_values(
    store: Store, names: Mapping[StoredVariable, str], written: Collection[StoredVariable]
) -> dict[str, Tensor | None]:
    """Of the buffers that no state dict has. One that the graph only reads is taken as it is."""
    with store.lock.shared:
        persistent = {
            x for name, x in store.variables.items() if store.roles[name] is not Role.TRANSIENT
        }
    buffers = [x for x in names if x not in persistent]
    read = [x for x in buffers if x not in written]
    present = dict(zip(read, store.read(read), strict=True))
    return {names[x]: present.get(x, x.first_value) for x in buffers}
