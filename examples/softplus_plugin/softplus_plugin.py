"""A plugin with one op, `act.softplus`, and a pass that finds it, `recover-softplus`.

pip install 'examples/softplus_plugin[test]'
lit examples/softplus_plugin/test
"""

from dataclasses import dataclass

from xdsl.ir import Dialect
from xdsl.irdl import irdl_op_definition
from xdsl.passes import ModulePass
from xdsl.universe import Universe

from transroad.dialects import ge
from transroad.transforms.driver import apply_patterns


@irdl_op_definition
class SoftplusOp(ge.MathOp, ge.CompositeOp):
    """`log(1 + exp(x))`, which does not overflow. `MathOp` gives it its operand and verifier."""

    name = "act.softplus"

    def decompose(self, build):
        x = build.wrap(self.source)
        return build.relu(x) + build.log(1 + build.exp(-x.map(ge.AbsOp)))


def log_of_exp_plus_one(op: ge.LogOp, build):
    if not isinstance(total := op.source.owner, ge.AddOp):
        return None
    for a, b in (total.operands, reversed(total.operands)):
        is_one = isinstance(b.owner, ge.ConstantOp) and b.owner.number == 1
        if is_one and isinstance(a.owner, ge.ExpOp):
            return build.wrap(a.owner.source).map(SoftplusOp)
    return None


@dataclass(frozen=True)
class RecoverSoftplus(ModulePass):
    """Replaces `log(1 + exp(x))`, which is infinite from x = 89 up, by `act.softplus`."""

    name = "recover-softplus"

    def apply(self, ctx, op):
        apply_patterns(op, [log_of_exp_plus_one])


UNIVERSE = Universe(
    all_dialects={"act": lambda: Dialect("act", [SoftplusOp])},
    all_passes={RecoverSoftplus.name: lambda: RecoverSoftplus},
)
