"""The round-trip files beside this one leave out no op."""

from pathlib import Path

import pytest

from transroad.dialects.text import DIALECTS, parse


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_every_op_makes_a_round_trip(dialect):
    module = parse(Path(__file__).with_name(f"{dialect.name}.mlir").read_text())
    assert {op.name for op in dialect.operations} - {op.name for op in module.walk()} == set()
