"""Which refs may share memory."""

from xdsl.ir import SSAValue

from transroad.dialects import ge


def storage(ref: SSAValue) -> str | None:
    """The variable that `ref` lies in. None is the caller's memory, where all may overlap."""
    return ref.owner.variable_name if isinstance(ref.owner, ge.RefOp) else None
