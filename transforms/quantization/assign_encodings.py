"""Chooses which variables are quantized, and how."""

from collections import defaultdict
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from transroad.dialects import ge
from transroad.dialects.attributes import spec_of
from transroad.dialects.stages import assigned_variables
from transroad.support.encoding import CODE_ALIGNMENT, PRECISIONS, CodeFormat, Encoding
from transroad.support.index import evaluate, product
from transroad.support.layout import TensorSpec
from transroad.transforms.calls import declare_replacements
from transroad.transforms.quantization.uses import WeightUse, weight_uses

INT8_GROUP, INT4_GROUP = 64, 32

SHORTEST_SIDE = 32
"""A preset leaves thinner weights alone, as first layers, classifiers and adapters are."""

NARROWING, SMALL_SHARE = 3, 0.005
"""A projection to a third of its input that is this small a share of a model keeps 8 bits.

Those of grouped keys and values are such, and cause a quarter of the error of 4 bits.
"""


@dataclass(frozen=True)
class AssignEncodings(ModulePass):
    """Gives an `encoding` to each weight whose `precision` asks for one.

    A weight is a variable that a matmul, a convolution or a lookup reads through views, and that
    the graph writes only if it trains it. Groups run along the axis that its first use sums over.

    A `preset` leaves out thin weights and LoRA's adapters. At `int4` it gives 8 bits to tables that
    are looked up, and to small projections that narrow their input to a third.
    """

    name = "assign-encodings"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        declared = ge.declared_variables(op)
        asking = {
            name: variable
            for name, variable in declared.items()
            if variable.precision and variable.precision.data in PRECISIONS
        }
        if not asking:
            return
        uses = defaultdict(list)
        for use in weight_uses(op):
            uses[use.variable].append(use)
        assigned = assigned_variables(op)
        total = sum(evaluate(spec_of(x.type).numel, {}) for x in declared.values())
        for name, variable in asking.items():
            is_state = name in assigned and not variable.trained
            if variable.encoding is None and not is_state:
                encoding = _encoding(variable, uses[name], total)
                variable.encoding = ge.EncodingAttr(encoding) if encoding else None
        declare_replacements(op)


def _encoding(variable: ge.VariableOp, uses: list[WeightUse], total: int) -> Encoding | None:
    """`total` counts the elements of all the graph's variables."""
    assert variable.precision is not None
    if (found := next(filter(None, (use.row_axes() for use in uses)), None)) is None:
        return None
    (order, summed), spec = found, spec_of(variable.type)
    rows, length = _count(spec, order[:-summed]), _count(spec, order[-summed:])
    format = PRECISIONS[variable.precision.data]
    if variable.preset:
        if min(rows, length) < SHORTEST_SIDE or "lora_" in variable.sym_name.data:
            return None
        is_table = any(isinstance(use.op, ge.GatherOp) for use in uses)
        is_small = rows * length < SMALL_SHARE * total
        is_narrowing = spec.rank == 2 and NARROWING * rows <= length
        if format is CodeFormat.uint4 and (is_table or (is_small and is_narrowing)):
            format = CodeFormat.int8
    encoding = Encoding(format, order, summed, _group(format, length))
    return encoding if encoding.fits(spec) else None


def _count(spec: TensorSpec, axes: tuple[int, ...]) -> int:
    return evaluate(product(spec.shape[axis] for axis in axes), {})


def _group(format: CodeFormat, length: int) -> int:
    """An fp8 code has an exponent of its own, so a whole row shares one scale."""
    padded = length + -length % CODE_ALIGNMENT
    if format is CodeFormat.fp8:
        return padded
    return INT8_GROUP if format is CodeFormat.int8 and padded % INT8_GROUP == 0 else INT4_GROUP
