"""Runs the two tools in this process, as a shell would."""

import io
import sys
from contextlib import redirect_stdout
from unittest import mock

from transroad.tools import opt, run
from transroad.transforms.registry import parse_passes, show_pass

TOOLS = {"transroad-opt": opt.main, "transroad-run": run.main}


def output_of(tool, *arguments, stdin=""):
    with (
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode()))),
        redirect_stdout(io.StringIO()) as stdout,
    ):
        TOOLS[tool]([*map(str, arguments)])
    return stdout.getvalue()


def after_each_pass(text, target):
    """Each pass of `compile`, and the IR after it, with the input first. Equal ones come once."""
    yield "nothing", text
    pipeline = output_of("transroad-opt", "-p", f"compile{{target={target}}}", "--print-pipeline")
    for each in parse_passes(pipeline):
        flags = "-p", show_pass(each), "--print-debuginfo"
        if text != (text := output_of("transroad-opt", *flags, stdin=text)):
            yield each.name, text
