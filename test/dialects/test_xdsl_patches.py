"""Each test shows a fault of plain xDSL. When one fails, remove the patch that it names."""

from dataclasses import dataclass

import pytest
from xdsl.dialects.builtin import BytesAttr, StringAttr, TensorType, f32
from xdsl.ir import Block
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError

from transroad.dialects import xdsl_patches
from transroad.dialects.text import LocatingParser, context


def test_read_escaped_utf8():
    name = StringAttr("caf\N{LATIN SMALL LETTER E WITH ACUTE}")
    (plain,) = Parser(context(), f"[{name}]").parse_attribute()
    (patched,) = LocatingParser(context(), f"[{name}]", None).parse_attribute()
    assert isinstance(plain, BytesAttr)
    assert patched == name


def test_reworded_errors():
    def message(text):
        with pytest.raises(ParseError) as error:
            Parser(context(), text).parse_module()
        return error.value.msg

    texts = "func.func @f() {\n  func.return\n", "# a note"
    assert [*map(message, texts)] == [*xdsl_patches.REWORDED_ERRORS]


def test_cache_of():
    hashes = []

    @dataclass(frozen=True)
    class Counted:
        def __hash__(self):
            hashes.append(self)
            return 0

    type = TensorType(f32, [2], StringAttr.new(Counted()))
    assert hash(type) == hash(type)
    assert len(hashes) == 2

    before = hash(type)
    xdsl_patches.cache_of(type)["spec"] = object()
    assert hash(type) == before


def test_restore_name_hint():
    first, plain, patched = Block(arg_types=[f32] * 3).args
    first.name_hint = "layer_0_1"
    plain.name_hint = first.name_hint
    xdsl_patches.restore_name_hint(patched, first.name_hint)
    assert plain.name_hint != first.name_hint == patched.name_hint
