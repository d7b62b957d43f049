"""What callers call a function's inputs and results: its attributes say, or else its text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr
from xdsl.ir import SSAValue

from transroad.dialects.ge.graph import NAME, name_attributes
from transroad.dialects.stages import entry_points

Spellings: TypeAlias = Mapping[SSAValue, str]
"""The names of a function's values in a text. Their name hints lose a suffix such as `_1`."""


def input_names(function: func.FuncOp) -> tuple[str, ...]:
    return _names(function.args, function.arg_attrs, "input")


def output_names(function: func.FuncOp) -> tuple[str, ...]:
    return _names(_boundary(function)[1], function.res_attrs, "output")


def _names(
    values: Sequence[SSAValue], attributes: ArrayAttr[DictionaryAttr] | None, stem: str
) -> tuple[str, ...]:
    names: list[str] = []
    for position, value in enumerate(values):
        given = attributes.data[position].data.get(NAME) if attributes else None
        name = given.data if isinstance(given, StringAttr) else value.name_hint
        names.append(name if name and name not in names else f"{stem}{position}")
    return tuple(names)


def keep_names(module: ModuleOp, spellings: Spellings) -> None:
    for function in entry_points(module):
        inputs, outputs = ([*map(spellings.get, x)] for x in _boundary(function))
        function.arg_attrs = function.arg_attrs or name_attributes(inputs)
        function.res_attrs = function.res_attrs or name_attributes(outputs)


@contextmanager
def names_kept(module: ModuleOp, spellings: Spellings) -> Iterator[None]:
    """Around passes. Only names that would then print otherwise are written as attributes."""
    functions = entry_points(module)
    runnable = [x for x in functions if len(functions) == 1 or x.sym_name.data == "main"]
    names = {x: [[*map(spellings.get, side)] for side in _boundary(x)] for x in runnable}
    yield
    for function, (inputs, outputs) in names.items():
        arguments, results = _boundary(function)
        if not _print_as(function, arguments, inputs):
            function.arg_attrs = function.arg_attrs or name_attributes(inputs)
        if not _print_as(function, results, outputs):
            function.res_attrs = function.res_attrs or name_attributes(outputs)


def _boundary(function: func.FuncOp) -> tuple[Sequence[SSAValue], Sequence[SSAValue]]:
    block = function.body.block
    return block.args, block.last_op.operands if block.last_op else ()


def _print_as(
    function: func.FuncOp, values: Sequence[SSAValue], names: Sequence[str | None]
) -> bool:
    """Of the values with one hint, the first prints without a suffix."""
    firsts: dict[str | None, SSAValue] = {}
    for op in function.walk():
        blocks = (block for region in op.regions for block in region.blocks)
        for value in (*op.results, *(argument for block in blocks for argument in block.args)):
            firsts.setdefault(value.name_hint, value)
    pairs = zip(values, names, strict=False)
    return all(name is None or firsts.get(name) is value for value, name in pairs)
