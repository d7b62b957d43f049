"""Runs the .mlir files with lit, and looks for checks that FileCheck would silently skip."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from transroad.transforms.pipeline import PASSES

ROOT = Path(__file__).parent
FILES = sorted(ROOT.rglob("*.mlir"))
SUFFIX = r"(-(NEXT|SAME|NOT|DAG|LABEL|EMPTY|COUNT-\d+))?(\{LITERAL\})?"


@pytest.mark.parametrize("folder", sorted({f.relative_to(ROOT).parts[0] for f in FILES}))
def test_lit(folder, tmp_path):
    lit = [sys.executable, "-c", "from lit.main import main; main()"]
    options = ["--verbose", "--workers=1", f"-Dout={tmp_path}"]
    run = subprocess.run([*lit, *options, ROOT / folder], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def ignored_directives(text):
    lists = re.findall(r"--check-prefix(?:es)?[= ]([\w,]+)", text)
    prefixes = {"CHECK", *(prefix for names in lists for prefix in names.split(","))}
    known = re.compile(f"(RUN|({'|'.join(prefixes)}){SUFFIX}):")
    suspects = re.findall(r"// *([A-Z][A-Z\d_{}-]+ ?:|(?i:check)[\w-]*:|CHECK\S*)", text)
    return [suspect for suspect in suspects if not known.fullmatch(suspect)]


def test_every_directive_is_known():
    found = {path.name: ignored_directives(path.read_text()) for path in FILES}
    assert {name: directives for name, directives in found.items() if directives} == {}


@pytest.mark.parametrize("line", ["CHECK-NXT: x", "CHEK: x", "CHECK x", "check: x", "CHECK : x"])
def test_a_misspelt_directive_is_found(line):
    assert ignored_directives(f"// CHECK: fine\n// {line}")


@pytest.mark.parametrize("kind", PASSES, ids=lambda kind: kind.name)
def test_each_pass_runs_alone_in_some_file(kind):
    alone = re.compile(rf"RUN: transroad-opt .*-p '?{kind.name}(\{{[^}}]*\}})?'? ")
    assert any(alone.search(path.read_text()) for path in Path(__file__).parent.rglob("*.mlir"))
