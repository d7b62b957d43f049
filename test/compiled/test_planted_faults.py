"""The check fails on cases that pass, once a fault is planted in their kernels."""

import re
from dataclasses import replace

import pytest
from compiled import execution
from compiled.cases import CASES
from compiled.engine import checked_engine
from compiled.execution import Fault
from ttsem.races import strip_barriers

from transroad.codegen.triton.emitter import TritonKernel
from transroad.codegen.triton.indexer import Indexer


@pytest.fixture
def plant(monkeypatch):
    """Has the emitter write `replacement` where it would write `pattern`."""

    def plant(pattern, replacement):
        emit = TritonKernel.emit

        def faulty(*arguments):
            emitted = emit(*arguments)
            return replace(emitted, definition=re.sub(pattern, replacement, emitted.definition))

        monkeypatch.setattr(TritonKernel, "emit", faulty)

    return plant


def assert_fails(name, kind, message):
    with pytest.raises(kind, match=message):
        CASES[name].check(checked_engine())


@pytest.mark.parametrize(
    ("name", "axis"),
    [
        ("broadcast", "i"),
        ("looped_softmax", "r"),
        ("bfloat16_linear", "k"),
        ("bfloat16_linear", "m"),
        ("grouped_causal_attention", "j"),
    ],
)
def test_a_missing_mask(monkeypatch, name, axis):
    masks = Indexer.masks
    monkeypatch.setattr(Indexer, "masks", lambda x, tile, along: masks(x, tile, {*along} - {axis}))
    assert_fails(name, Fault, "a read out of bounds")


def test_a_mask_that_is_one_too_long(plant):
    plant(r"r_mask = r <", "r_mask = r <=")
    assert_fails("resident_layer_norm", Fault, "a read out of bounds at byte 400 of")


def test_a_store_without_its_mask(plant):
    plant(r"(tl\.store\(.*), mask=.*", r"\1)")
    assert_fails("broadcast", Fault, "a write out of bounds")


def test_a_causal_mask_that_hides_the_diagonal(plant):
    plant(r"<= m\[:, None\]", "< m[:, None]")
    assert_fails("grouped_causal_attention", AssertionError, "not close")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("accumulating_scatter", "two lanes of one store"),
        # Its answer is right when programs run one after another, as they do here.
        ("accumulating_scatter_of_long_rows", "race between programs"),
    ],
)
def test_an_addition_that_is_not_atomic(plant, name, message):
    atomic = r"tl\.atomic_add\((.*), (\w+), (mask=.*), sem=.*"
    plant(atomic, r"tl.store(\1, tl.load(\1, \3) + \2, \3)")
    assert_fails(name, Fault, message)


def test_an_update_in_place_without_its_barrier(plant):
    plant(r"tl\.debug_barrier\(\)", "pass")
    assert_fails("running_mean_in_place", Fault, "read-write race between warps")


@pytest.mark.parametrize("name", ["bfloat16_linear", "two_row_linear", "grouped_causal_attention"])
def test_shared_memory_without_barriers(monkeypatch, name):
    with_barriers = execution.with_barriers
    monkeypatch.setattr(
        execution, "with_barriers", lambda text: strip_barriers(with_barriers(text))
    )
    assert_fails(name, Fault, "a race in shared memory")
