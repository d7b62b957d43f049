"""A build leaves Python's cycle collector as the user has set it."""

import gc
from contextlib import ExitStack

import pytest

from transroad.support.utils.collector import collector_paused


@pytest.fixture(autouse=True)
def settings():
    thresholds = gc.get_threshold()
    yield thresholds
    gc.set_threshold(*thresholds)
    gc.enable()


def test_nothing_is_collected_meanwhile(settings):
    with pytest.raises(KeyError), collector_paused():
        before = gc.get_stats()
        lists = [[] for _ in range(10 * settings[0])]
        assert lists and gc.get_stats() == before
        raise KeyError
    assert gc.get_threshold() == settings


def test_a_pause_ends_with_the_build_that_began_it(settings):
    with ExitStack() as later:
        with collector_paused():
            later.enter_context(collector_paused())
        assert gc.get_threshold() == settings
    assert gc.get_threshold() == settings


def test_what_the_user_sets_meanwhile_stays():
    with collector_paused():
        gc.disable()
        gc.set_threshold(1234)
    assert (gc.isenabled(), gc.get_threshold()[0]) == (False, 1234)
