"""Progress on a terminal, and warnings about slow paths."""

import io
import sys
from threading import Event

import pytest
import torch
from torch import nn, randn

import transroad
from transroad.support.utils import progress, slow_path
from transroad.support.utils.slow_path import SlowPathWarning


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.written = Event()

    def isatty(self):
        return True

    def flush(self):
        self.written.set()


def test_a_long_job_shows_a_line_and_erases_it(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.progress("building main"):
        terminal.written.wait(60)
    assert "transroad: building main" in terminal.getvalue()
    assert terminal.getvalue().endswith("\r\x1b[K")


def test_a_short_job_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 600)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.progress("building main"):
        pass
    assert terminal.getvalue() == ""


def test_a_build_is_silent_without_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 0)
    transroad.explain(lambda x: x + 1, randn(3))
    assert capsys.readouterr() == ("", "")


class Scale(nn.Module):
    def forward(self, x, factor):
        return x * factor


def test_a_build_on_every_call_warns_once(monkeypatch):
    monkeypatch.setattr(slow_path, "PATIENCE", 2)
    with transroad.Session() as session, pytest.warns(SlowPathWarning) as caught:
        graph = session.add_graph(Scale())
        for factor in range(3):
            graph(randn(3), factor)
    [warning] = (x for x in caught if x.category is SlowPathWarning)
    assert "built on every call, because each has a new Python value" in str(warning.message)


@pytest.mark.parametrize(("period", "warnings"), [(1, 1), (2, 0)])
def test_a_refresh_warns_only_if_it_is_on_every_call(period, warnings, recwarn):
    with transroad.Session() as session:
        graph = session.add_graph(nn.BatchNorm1d(3).eval())
        for call in range(3 * slow_path.PATIENCE):
            if call % period == 0:
                session.variables["weight"].write(randn(3))
            graph(randn(4, 3))
    assert sum("derived variables again" in str(x.message) for x in recwarn) == warnings


def test_overlapping_inputs_on_every_call_warn():
    fast, base = torch.compile(lambda x, y: x.add_(1) + y, backend="transroad"), randn(5)
    fast(randn(4), randn(4))
    with pytest.warns(SlowPathWarning, match="shares memory"):
        for _ in range(slow_path.PATIENCE):
            fast(base[1:], base[:4])
