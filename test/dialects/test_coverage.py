"""The round-trip files beside this one leave out no op."""

import re
from pathlib import Path

import pytest

from transroad.dialects.summaries import example_of
from transroad.dialects.text import DIALECTS, parse, show


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_every_op_makes_a_round_trip(dialect):
    module = parse(Path(__file__).with_name(f"{dialect.name}.mlir").read_text())
    assert {op.name for op in dialect.operations} - {op.name for op in module.walk()} == set()


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_every_op_has_an_example_that_is_known_to_parse(dialect):
    def words(text):
        return " ".join(re.sub(r"%\w+", "%", text).split())

    text = words(show(parse(Path(__file__).with_name(f"{dialect.name}.mlir").read_text())))
    for kind in dialect.operations:
        first, *rest = words(example_of(kind)).split("...")
        assert first and all(part in text for part in (first, *rest)), kind.name
