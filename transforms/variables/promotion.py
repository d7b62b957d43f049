"""Promotes refs to SSA values, as LLVM's mem2reg does, so that all assigns can come last."""

from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from transroad.dialects import ge
from transroad.dialects.ge.builder import Ref
from transroad.transforms.driver import builder_before, replace_value

Contents = dict[ge.Storage, SSAValue]
"""What each ref that has been assigned holds by now."""


def promote_refs(body: Block) -> list[Operation]:
    """Takes every assign out of a function without `ge.rows`, and gives one for each ref.

    A later read gets the assigned value. A branch or a loop yields what it would have assigned.
    """
    promoter = _Promoter()
    contents = promoter.promote(body, {})
    assigns: list[Operation] = []
    for storage, old in promoter.assigns.items():
        assigns.append(new := ge.AssignOp.of([promoter.refs[storage], contents[storage]]))
        new.location, new.attributes = old.location, old.attributes
    return assigns


class _Promoter:
    def __init__(self) -> None:
        self.refs: dict[ge.Storage, SSAValue] = {}
        """One for each storage, in the function's own block."""
        self.assigns: dict[ge.Storage, ge.AssignOp] = {}
        """The last of each."""

    def promote(self, block: Block, contents: Contents) -> Contents:
        """Gives the contents at the end of `block`, from those at its start."""
        contents = dict(contents)
        for op in list(block.ops):
            if isinstance(op, ge.AssignOp):
                storage = ge.storage_of(op.ref)
                self.refs.setdefault(storage, op.ref)
                contents[storage], self.assigns[storage] = op.value, op
                block.erase_op(op)
            elif isinstance(op, ge.ReadOp) and (storage := ge.storage_of(op.ref)) in contents:
                replace_value(op.result, builder_before(op).wrap(contents[storage]))
                block.erase_op(op)
            elif isinstance(op, ge.ControlOp):
                self._promote_regions(op, contents)
        return contents

    def _promote_regions(self, op: ge.ControlOp, contents: Contents) -> None:
        refs = {ge.storage_of(x.ref): x.ref for x in op.walk() if isinstance(x, ge.AssignOp)}
        for storage in (x for x in refs if x not in contents):
            self.refs[storage] = _hoisted(refs[storage], op)
            contents[storage] = Ref(builder_before(op), self.refs[storage]).read().ssa
        before = [contents[storage] for storage in refs]
        is_loop = isinstance(op, ge.WhileOp)
        for block in (region.block for region in op.regions):
            inner = dict(contents)
            for storage in refs if is_loop else ():
                inner[storage] = block.insert_arg(contents[storage].type, len(block.args))
            inner, end = self.promote(block, inner), block.last_op
            assert end is not None
            if not (isinstance(op, ge.WhileOp) and block is op.test.block):
                end.operands = [*end.operands, *(inner[storage] for storage in refs)]
        results = _with_more_results(op, before if is_loop else [], like=before)
        contents.update(zip(refs, results, strict=True))


def _hoisted(ref: SSAValue, op: Operation) -> SSAValue:
    """The same ref, defined before `op`."""
    if isinstance(ref.owner, ge.RefOp) and op.is_ancestor(ref.owner):
        return builder_before(op).insert(ref.owner.clone()).result
    return ref


def _with_more_results(
    op: ge.ControlOp, operands: list[SSAValue], like: list[SSAValue]
) -> list[SSAValue]:
    """Replaces `op` by one that also has these operands, and results of these types."""
    new = op.create(
        operands=[*op.operands, *operands],
        result_types=[*op.result_types, *(value.type for value in like)],
        attributes=op.attributes,
        regions=[op.detach_region(region) for region in op.regions],
    )
    new.location, count = op.location, len(op.results)
    Rewriter.replace_op(op, new, new.results[:count])
    return list(new.results[count:])
