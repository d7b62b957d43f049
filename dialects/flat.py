"""IR as plain lists, for a cache. They are written and read many times as fast as text."""

import hashlib
import pickle
from collections.abc import Sequence
from typing import Any, TypeAlias

from xdsl.dialects.builtin import ArrayAttr, IntAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Block, Operation, ParametrizedAttribute, Region, SSAValue

from transroad.dialects.xdsl_patches import restore_name_hint

# These are plain tuples, which pickle reads and writes fastest.
_FlatValues: TypeAlias = tuple[list[Attribute], list[str | None]]
"""Types and name hints."""
_FlatOp: TypeAlias = tuple[Any, ...]
"""Class, operands by number, properties, attributes, location, regions and results."""
FlatBlock: TypeAlias = tuple[_FlatValues, list[_FlatOp]]


def _flatten_block(block: Block, numbers: dict[SSAValue, int]) -> FlatBlock:
    """Values are numbered in the order of their definitions."""
    arguments = _flatten_values(block.args, numbers)
    return arguments, [_flatten_op(op, numbers) for op in block.ops]


def _flatten_op(op: Operation, numbers: dict[SSAValue, int]) -> _FlatOp:
    operands = [numbers[operand] for operand in op.operands]
    regions = [[_flatten_block(block, numbers) for block in x.blocks] for x in op.regions]
    results = _flatten_values(op.results, numbers)
    return type(op), operands, {**op.properties}, {**op.attributes}, op.location, regions, results


def _flatten_values(values: Sequence[SSAValue], numbers: dict[SSAValue, int]) -> _FlatValues:
    for value in values:
        numbers[value] = len(numbers)
    return [value.type for value in values], [value.name_hint for value in values]


def _build_block(flat: FlatBlock, values: list[SSAValue]) -> Block:
    (types, hints), ops = flat
    block = Block(arg_types=types)
    _define(block.args, hints, values)
    for op in ops:
        block.add_op(_build_op(op, values))
    return block


def _build_op(flat: _FlatOp, values: list[SSAValue]) -> Operation:
    kind, operands, properties, attributes, location, regions, (types, hints) = flat
    op: Operation = kind.create(
        operands=[values[number] for number in operands],
        result_types=types,
        properties={**properties},
        attributes={**attributes},
        regions=[Region([_build_block(block, values) for block in x]) for x in regions],
    )
    op.location = location
    _define(op.results, hints, values)
    return op


def _define(new: Sequence[SSAValue], hints: list[str | None], values: list[SSAValue]) -> None:
    for value, hint in zip(new, hints, strict=True):
        restore_name_hint(value, hint)
        values.append(value)


def flattened(module: ModuleOp) -> FlatBlock:
    """A copy that takes far less time and memory than a clone. Equal modules give equal ones."""
    return _flatten_block(module.body.block, {})


def rebuilt(flat: FlatBlock) -> ModuleOp:
    return ModuleOp(Region(_build_block(flat, [])))


def to_bytes(module: ModuleOp) -> bytes:
    return pickle.dumps(flattened(module))


def restore(module: ModuleOp, data: bytes) -> None:
    """Gives `module` the ops that `to_bytes` saw. It is a pickle, so it must be our own."""
    module.body.detach_block(0)
    module.body.add_block(_build_block(pickle.loads(data), []))


def digest(module: ModuleOp) -> str:
    """Equal for equal modules, in every process. Names and locations count."""
    texts: dict[int, str] = {}
    words: list[str] = []

    def text_of(attribute: Attribute) -> str:
        """xDSL's printer is slow, above all on the strings in locations."""
        if id(attribute) not in texts:
            if isinstance(attribute, StringAttr | IntAttr):
                texts[id(attribute)] = repr(attribute.data)
            elif isinstance(attribute, ParametrizedAttribute | ArrayAttr):
                parts = attribute if isinstance(attribute, ArrayAttr) else attribute.parameters
                texts[id(attribute)] = f"{attribute.name}<{','.join(map(text_of, parts))}>"
            else:
                texts[id(attribute)] = str(attribute)
        return texts[id(attribute)]

    def add(part: Any) -> None:
        if isinstance(part, list | tuple | dict):
            words.append(f"[{len(part)}")
            for item in part.items() if isinstance(part, dict) else part:
                add(item)
        else:
            words.append(text_of(part) if isinstance(part, Attribute) else repr(part))

    add(flattened(module))
    return hashlib.sha256("\0".join(words).encode(errors="surrogatepass")).hexdigest()
