"""Makes the codes and scales of each encoded variable into variables of their own.

From here on they are like any others: they get roads, and assigns to them are done in place.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, SymbolRefAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.ge.builder import Builder, Ref, Value
from transroad.dialects.ge.encoding import Parts, decode, encode
from transroad.dialects.ge.graph import Declarations
from transroad.dialects.syntax import where
from transroad.support.encoding import Encoding, PartSpecs, part_names
from transroad.support.errors import Error
from transroad.support.index import Size, axes, var, variables
from transroad.transforms.analysis.weights import is_decoded
from transroad.transforms.driver import (
    apply_patterns_once,
    builder_before,
    matmul_like,
    remove_dead_ops,
    replace_value,
)
from transroad.transforms.quantization.uses import WeightUse, weight_uses
from transroad.transforms.variables.expand_rows import ExpandRows


@dataclass(frozen=True)
class ExpandEncodings(ModulePass):
    """Gives each variable `@w` with an `encoding` the variables `@"w:codes"` and `@"w:scales"`.

    Matmuls, convolutions and lookups then read a `ge.decode` of those, and each assign encodes as
    well. All other readers keep the master, so a gradient goes straight through. A variable with
    `no_master` disappears. A `ge.encoded` records each encoding.
    """

    name = "expand-encodings"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        encoded = {name: x for name, x in ge.declared_variables(op).items() if x.encoding}
        if not encoded:
            return
        ExpandRows().apply(ctx, op)
        expander, ops = _Expander(op, encoded), list(op.walk())
        for use in [use for use in weight_uses(op) if use.variable in encoded]:
            expander.decode_operand(use)
        accesses = [x for x in ops if isinstance(x, ge.ReadOp | ge.AssignOp)]
        accesses = [x for x in accesses if ge.variable_of(x.ref) in encoded]
        for assign in (x for x in accesses if isinstance(x, ge.AssignOp)):
            expander.encode_assigned(assign)
        for read in (x for x in accesses if isinstance(x, ge.ReadOp)):
            expander.replace_unless_mastered(read)
        apply_patterns_once(op, [put_weight_on_the_right])
        remove_dead_ops(op)
        for name, variable in encoded.items():
            record = ge.EncodedOp.of(
                variable=SymbolRefAttr(name),
                declared=variable.type,
                encoding=variable.encoding,
                no_master=variable.no_master,
            )
            Rewriter.insert_op(record, InsertPoint.before(expander.codes_of(name)))
            variable.encoding = variable.precision = variable.preset = None
            if variable.no_master:
                Rewriter.erase_op(variable)


def put_weight_on_the_right(op: ge.MatmulOp, build: Builder) -> Value | None:
    """w @ x -> (x.T @ w.T).T, since the fast kernels decode only their right operand."""
    if not is_decoded(op.lhs) or is_decoded(op.rhs):
        return None
    weight, x = map(build.wrap, op.operands)
    return matmul_like(op, x.T, weight.T, spec_of(op.result).dtype).T


class _Expander:
    def __init__(self, module: ModuleOp, encoded: Mapping[str, ge.VariableOp]):
        self._declarations, self._encoded = Declarations(module), encoded
        self._parts: dict[ge.ReadOp, Parts] = {}
        for name, variable in encoded.items():
            _check(variable, self._declarations.variables)
            for part, spec in zip(part_names(name), self._specs(name), strict=True):
                self._declarations.declare(part, spec).trained = variable.trained

    def codes_of(self, name: str) -> ge.VariableOp:
        return self._declarations.variables[part_names(name)[0]]

    def decode_operand(self, use: WeightUse) -> None:
        read = use.viewed.source.owner
        assert isinstance(read, ge.ReadOp)
        build = builder_before(use.op)
        value = self._decoded(read, build, rounds_activations=True)
        for view in use.viewed.views:
            value = build.emit(type(view), [value], spec_of(view.result), **view.properties)
        use.op.operands[use.position] = value.ssa

    def encode_assigned(self, op: ge.AssignOp) -> None:
        name, build = str(ge.variable_of(op.ref)), builder_before(op)
        encoding = self._encoding(name)
        if rows := _written_rows(op, encoding):
            read, updates, place = rows
            pairs = zip(self._read_parts(read, build), encode(updates, encoding), strict=True)
            parts = [old.scatter(new, [place, *axes(new.rank)[1:]]) for old, new in pairs]
        else:
            parts = [*encode(build.wrap(op.value), encoding)]
        for ref, part in zip(self._refs(name, build), parts, strict=True):
            ref.assign(part)
        if self._encoded[name].no_master:
            Rewriter.erase_op(op)

    def replace_unless_mastered(self, read: ge.ReadOp) -> None:
        if self._encoded[str(ge.variable_of(read.ref))].no_master:
            replace_value(read.result, self._decoded(read, builder_before(read)))

    def _encoding(self, name: str) -> Encoding:
        encoding = self._encoded[name].encoding
        assert encoding is not None
        return encoding.data

    def _specs(self, name: str) -> PartSpecs:
        return self._encoding(name).parts(spec_of(self._encoded[name].type).shape)

    def _refs(self, name: str, build: Builder) -> list[Ref]:
        parts = zip(part_names(name), self._specs(name), strict=True)
        return [self._declarations.variable(build, part, spec) for part, spec in parts]

    def _read_parts(self, read: ge.ReadOp, build: Builder) -> Parts:
        """As they are when `read` runs."""
        if read not in self._parts:
            refs = self._refs(str(ge.variable_of(read.ref)), builder_before(read))
            self._parts[read] = Parts(*(ref.read() for ref in refs))
        return Parts(*(build.wrap(part.ssa) for part in self._parts[read]))

    def _decoded(self, read: ge.ReadOp, build: Builder, rounds_activations: bool = False) -> Value:
        parts = self._read_parts(read, build)
        encoding = self._encoding(str(ge.variable_of(read.ref)))
        return decode(parts, encoding, spec_of(read.result), rounds_activations)


def _check(variable: ge.VariableOp, declared: Mapping[str, ge.VariableOp]) -> None:
    name = variable.sym_name.data
    if variable.no_master and variable.trained:
        message = f"the variable {name!r} cannot be trained, since it is quantized with no master"
        hint = "use keep_master=True, freeze it, or give it None in a mapping for precision"
        raise Error(message, where=where(variable), hint=hint)
    if variable.road:
        message = f"the variable {name!r} has both a road and an encoding"
        raise Error(message, where=where(variable), hint="run expand-encodings first")
    for part in (part for part in part_names(name) if part in declared):
        message = f"the name {part!r} is needed for a part of the quantized variable {name!r}"
        raise Error(message, where=where(declared[part]), hint="rename that variable")


def _written_rows(
    op: ge.AssignOp, encoding: Encoding
) -> tuple[ge.ReadOp, Value, Size | Value] | None:
    """If `op` replaces whole rows: the read that it starts from, the rows, and where they go."""
    scatter = op.value.owner
    if not isinstance(scatter, ge.ScatterOp) or scatter.accumulate or not encoding.keeps_rows:
        return None
    read, build = scatter.base.owner, builder_before(op)
    if not isinstance(read, ge.ReadOp) or ge.storage_of(read.ref) != ge.storage_of(op.ref):
        return None
    updates, (place, *others) = build.wrap(scatter.updates), scatter.at.data
    is_whole = updates.shape[1:] == spec_of(read.result).shape[1:]
    if not is_whole or tuple(others) != axes(updates.rank)[1:]:
        return None
    if not scatter.indices:
        is_run = variables(place - var("d0")).isdisjoint(map(str, axes(updates.rank)))
        return (read, updates, place) if is_run else None
    ids = _one_for_each_row(scatter.indices[0])
    if ids is None:
        return None
    rank = encoding.parts(updates.shape).codes.rank
    return read, updates, build.wrap(ids).reshape([updates.shape[0], *[1] * (rank - 1)])


def _one_for_each_row(indices: SSAValue) -> SSAValue | None:
    spec = spec_of(indices)
    if isinstance(op := indices.owner, ge.BroadcastOp):
        is_column = spec_of(op.source).shape == (spec.shape[0], *[1] * (spec.rank - 1))
        return op.source if is_column else None
    return None
