"""IR as plain lists, for a cache. They are written and read many times as fast as text."""

import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue


def _flat(block: Block, numbers: dict[SSAValue, int]) -> Any:
    def defined(values: Any) -> Any:
        for value in values:
            numbers[value] = len(numbers)
        return [x.type for x in values], [x.name_hint for x in values]

    def flat(op: Operation) -> Any:
        operands = [numbers[x] for x in op.operands]
        regions = [[_flat(inner, numbers) for inner in region.blocks] for region in op.regions]
        return (
            type(op),
            operands,
            op.properties,
            op.attributes,
            op.location,
            regions,
            defined(op.results),
        )

    return defined(block.args), [*map(flat, block.ops)]


def _built(flat: Any, values: list[SSAValue]) -> Block:
    def define(new: Any, hints: Any) -> None:
        for value, hint in zip(new, hints, strict=True):
            value._name = hint  # checked when it was first given
            values.append(value)

    (types, hints), ops = flat
    block = Block(arg_types=types)
    define(block.args, hints)
    for kind, operands, properties, attributes, location, regions, (types, hints) in ops:
        op = kind.create(
            operands=[values[number] for number in operands],
            result_types=types,
            properties=properties,
            attributes=attributes,
            regions=[Region([_built(inner, values) for inner in blocks]) for blocks in regions],
        )
        op.location = location
        define(op.results, hints)
        block.add_op(op)
    return block


def to_bytes(module: ModuleOp) -> bytes:
    return pickle.dumps(_flat(module.body.block, {}))


def restore(module: ModuleOp, data: bytes) -> None:
    """Gives `module` the ops that `to_bytes` saw. It is a pickle, so it must be our own."""
    module.body.detach_block(0)
    module.body.add_block(_built(pickle.loads(data), []))


def digest(module: ModuleOp) -> str:
    """Equal for equal modules, in every process. Names and locations count."""
    texts: dict[int, str] = {}

    def words(part: Any) -> Iterator[str]:
        if isinstance(part, Attribute):
            if id(part) not in texts:
                texts[id(part)] = str(part)
            yield texts[id(part)]
        elif isinstance(part, list | tuple | dict):
            yield f"[{len(part)}"
            for item in part.items() if isinstance(part, dict) else part:
                yield from words(item)
        else:
            yield repr(part)

    text = "\0".join(words(_flat(module.body.block, {})))
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
