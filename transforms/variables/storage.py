"""What a store and the passes tell each other about variables, as typed records.

Constraints go into a module as properties of its `ge.variable`s, and the plan is read off it.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, UnitAttr
from xdsl.ir import SSAValue

from transroad.dialects import ge
from transroad.dialects.attributes import RoadAttr, spec_of
from transroad.dialects.ge.graph import GraphBuilder
from transroad.dialects.stages import assigned_variables
from transroad.support.encoding import PRECISIONS, Encoding
from transroad.support.layout import TensorSpec
from transroad.support.road import Road, RoadStep


@dataclass(frozen=True)
class StorageConstraint:
    held: Road = ()
    """The road that the variable is on now."""
    is_fixed: bool = False
    """Whether it has to stay there."""
    tied_to: str | None = None
    """Its first name in the module, if this is another."""
    precision: str | None = None
    is_preset: bool = False
    encoding: Encoding | None = None
    """The one that it has already."""
    has_master: bool = True
    """Whether it keeps its floats, if it is or gets quantized."""


def constrain(module: ModuleOp, constraints: Mapping[str, StorageConstraint]) -> None:
    for name, op in ge.declared_variables(module).items():
        constraint = constraints[name]
        op.held = RoadAttr(constraint.held) if constraint.held else None
        op.fixed = UnitAttr() if constraint.is_fixed else op.fixed
        op.tied = SymbolRefAttr(constraint.tied_to) if constraint.tied_to is not None else None
        op.precision = StringAttr(constraint.precision) if constraint.precision else None
        op.preset = UnitAttr() if constraint.precision and constraint.is_preset else None
        op.encoding = ge.EncodingAttr(constraint.encoding) if constraint.encoding else None
        may_quantize = constraint.encoding or constraint.precision in PRECISIONS
        op.no_master = UnitAttr() if may_quantize and not constraint.has_master else None


def constrain_parts(module: ModuleOp, constraints: Mapping[str, StorageConstraint]) -> None:
    """The codes and scales that `expand-encodings` has declared."""
    declared = ge.declared_variables(module)
    for name, constraint in constraints.items():
        op = declared[name]
        op.held = RoadAttr(constraint.held) if constraint.held else None
        op.fixed = UnitAttr() if constraint.is_fixed else None


@dataclass(frozen=True)
class VariablePlan:
    road: Road
    is_wanted: bool
    """Whether the module gains by that road."""


@dataclass(frozen=True)
class DerivedPlan:
    spec: TensorSpec
    sources: tuple[str, ...]
    refresh: ModuleOp
    """Its `@main` takes the sources as they are stored, and then a ref to write to."""
    is_assigned: bool
    """Whether the module itself writes it along with its sources."""


@dataclass(frozen=True)
class StoragePlan:
    variables: Mapping[str, VariablePlan]
    derived: Mapping[str, DerivedPlan]

    @staticmethod
    def of(module: ModuleOp) -> "StoragePlan":
        assigned = assigned_variables(module)
        variables = {
            name: VariablePlan(_road(op), op.wanted is not None)
            for name, op in ge.declared_variables(module).items()
        }
        derived = {
            name: DerivedPlan(op.stored, (*op.source_names,), _as_module(op), name in assigned)
            for name, op in ge.derived_variables(module).items()
        }
        return StoragePlan(variables, derived)


def _road(op: ge.VariableOp) -> Road:
    """An engine that plans no roads leaves the layout that the source declared."""
    return (RoadStep("transdata", op.stored),) if op.stored.layout and not op.steps else op.steps


def _as_module(op: ge.DerivedOp) -> ModuleOp:
    """Its values have no names, so that equal refreshes print alike."""
    graph, spec = GraphBuilder(), op.stored
    copies: dict[SSAValue, SSAValue] = {}
    for argument in op.refresh.block.args:
        source = spec_of(argument)
        copies[argument] = graph.input("source", source.dtype, source.shape, source.layout).ssa
    derived = graph.mutable_input("derived", spec.dtype, spec.shape, spec.layout)
    *body, end = op.refresh.ops
    for inner in body:
        copy = graph.point.insert(inner.clone(copies, clone_name_hints=False))
        copy.location = inner.location
    derived.assign(graph.wrap(copies[end.operands[0]]))
    return graph.finish()
