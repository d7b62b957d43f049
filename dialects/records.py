"""Syntax for frozen dataclasses inside attributes: `name<field = value, flag>`.

A field is an int, a name, a tuple of either, or a bool. One that is None or False is left out.
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from enum import EnumType
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from xdsl.parser import AttrParser

from transroad.dialects.attributes import bracketed, parse_bracketed

R = TypeVar("R")


def show_record(name: str, record: Any) -> str:
    parts = []
    for field in fields(record):
        value = getattr(record, field.name)
        if value is True:
            parts.append(field.name)
        elif value is not None and value is not False:
            parts.append(f"{field.name} = {bracketed(value) if type(value) is tuple else value}")
    return f"{name}<{', '.join(parts)}>"


def parse_record(parser: AttrParser, kinds: Mapping[str, type[R]]) -> R:
    return parse_fields(parser, kinds[parser.parse_keyword_in(tuple(kinds))])


def parse_fields(parser: AttrParser, record_type: type[R]) -> R:
    kind: Any = record_type
    hints = get_type_hints(kind)
    types = {field.name: hints[field.name] for field in fields(kind)}
    values: dict[str, Any] = {}

    def parse_field() -> None:
        start, name = parser.pos, parser.parse_keyword_in(tuple(types))
        if name in values:
            parser.raise_error(f"the field {name} is given twice", start)
        if types[name] is bool:
            values[name] = True
        else:
            parser.parse_punctuation("=")
            values[name] = _parse_value(parser, types[name])

    parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_field)
    for field in fields(kind):
        if field.name not in values and field.default is MISSING:
            parser.raise_error(f"the field {field.name} is missing")
    record: R = kind(**values)
    return record


def _parse_value(parser: AttrParser, type: Any) -> Any:
    if isinstance(type, UnionType):
        (type,) = (option for option in get_args(type) if option is not NoneType)
    if get_origin(type) is tuple:
        return parse_bracketed(parser, lambda: _parse_value(parser, get_args(type)[0]))
    if isinstance(type, EnumType):
        return parser.parse_str_enum(type)  # type: ignore[arg-type]
    return parser.parse_integer(allow_boolean=False) if type is int else parser.parse_identifier()
