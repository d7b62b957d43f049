"""The manual's code runs, its outputs are the real ones, and its links lead somewhere.

A page's blocks run in order, in one namespace and one folder. A block marked `output`, as in
"```mlir output", is what the block before it printed, with `...` for anything that is left out.
"""

import re
import shlex
from dataclasses import dataclass, fields
from itertools import groupby, takewhile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import transroad
from helpers import api_page, reference_page
from helpers.language_models import language_model, letter_tokenizer, prompts
from helpers.tools import TOOLS, output_of
from transroad.engine.options import Options

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
NOT_RUN = ("pip install ", ".venv/bin/python -m ", "python -m benchmarks", ".ci/run")
NOT_RUN += (".venv/bin/lit ", "lit ", "diff -r ")
"""They install, test or measure. Of a `make` line, only the targets are checked."""
NOT_CODE = ("", "text", "toml")


@dataclass(frozen=True)
class Block:
    kind: str
    text: str
    line: int


def blocks(page):
    text = page.read_text()
    return [Block(x[2], x[3], text.count("\n", 0, x.start(3))) for x in FENCE.finditer(text)]


def write_onnx_model():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        encoder (int64[B, T] input_ids, int64[B, T] attention_mask)
            => (float[B, T, 4] last_hidden_state) {
            ids = Mul(input_ids, attention_mask)
            last_hidden_state = Gather(table, ids)
        }""")
    name = model.graph.node[1].input[0] = "embeddings.word_embeddings.weight"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((9, 4), "f"), name))
    onnx.save(model, "model.onnx")


def prelude(page):
    """What a page takes for granted. The README takes nothing, and the others its model."""
    if page == README:
        return {}
    Path("examples").symlink_to(ROOT / "examples")
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
    x = torch.randn(8, 64)
    names = {"torch": torch, "transroad": transroad, "nn": nn, "model": model, "x": x}
    if page.stem in ("deploying", "runtime"):
        names["session"] = transroad.Session()
        names["graph"] = names["session"].add_graph(model, example=((x,), {}))
    if page.stem in ("deploying", "onnx", "toolchain"):
        write_onnx_model()
        np.save("x.npy", x.numpy())
    if page.stem == "onnx":
        ids = torch.ones(2, 3, dtype=torch.int64)
        names |= {"session": transroad.Session(), "ids": ids, "mask": ids}
        names["table"] = torch.randn(9, 4)
    if page.stem in ("generation", "recipes"):
        names |= language_prelude()
    if page.stem == "training":
        names["batches"] = [(x, torch.arange(8))] * 2
    return names


def language_prelude():
    model, inputs = language_model(num_hidden_layers=1), prompts(3, 5)
    model.save_pretrained("model")
    letter_tokenizer().save_pretrained("model")
    dataset = [{"input_ids": row, "labels": row} for row in inputs["input_ids"]]
    return {"model": model, "inputs": inputs, "folder": "model", "dataset": dataset}


def run_shell(text):
    lines = iter(text.splitlines())
    for line in lines:
        match shlex.split(line, comments=True):
            case []:
                pass
            case [tool, *_] as words if tool in TOOLS:
                text = ""
                for is_pipe, command in groupby(words, "|".__eq__):
                    text = text if is_pipe else output_of(*command, stdin=text)
                print(text, end="")
            case ["cat", ">", name, "<<EOF"]:
                Path(name).write_text("\n".join(takewhile("EOF".__ne__, lines)) + "\n")
            case ["cat", name]:
                print(Path(name).read_text())
            case ["make", *words]:
                targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
                assert {word for word in words if "=" not in word} <= set(targets), line
            case _:
                assert line.startswith(NOT_RUN), f"there is no way to run: {line}"


def is_shown(shown, printed):
    """`...` is any lines if it stands alone, and otherwise any part of its line."""
    pattern = "".join(
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in shown.splitlines()
    )
    return re.fullmatch(pattern, printed.strip("\n") + "\n") is not None


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.compiler.reset()
    names = {"__name__": "__main__", **prelude(page)}
    for block in blocks(page):
        where, printed = f"{page.name}:{block.line}", capsys.readouterr().out
        if block.kind.endswith(" output"):
            assert is_shown(block.text, printed), f"{where} should show:\n{printed}"
        elif block.kind == "python":
            exec(compile("\n" * block.line + block.text, str(page), "exec"), names)
        elif block.kind == "sh":
            run_shell(block.text)
        else:
            assert block.kind in NOT_CODE, f"{where}: there is no way to run {block.kind}"


@pytest.mark.parametrize(
    ("shown", "fits"),
    [("a b\nc", True), ("...\nc", True), ("a ...\n...", True), ("a b", False), ("a ...", False)],
)
def test_an_output_is_compared_whole(shown, fits):
    assert is_shown(shown, "a b\nc\n") == fits


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    """Each relative one, as a path and an anchor."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pages
def test_links_lead_somewhere(page):
    """The paths in the tables of interfaces and recipes are links, so this covers them."""
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path, x) for path, x in links(page) if x and x not in anchors(path)] == []


@pages
def test_a_table_is_in_the_file_that_is_named_for_it(page):
    for name, path in re.findall(r"`(\w+)` in \[[^]]*\]\(([^)]*\.py)\)", prose(page)):
        assert re.search(rf"^(def )?{name}\b", (page.parent / path).read_text(), re.MULTILINE)


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(README)}


def test_each_row_of_the_five_interfaces_names_code_and_tests():
    sections = prose(ROOT / "docs/interfaces.md").split("\n## ")[1:]
    assert len(sections) == 5
    for section in sections:
        _, *rows = re.findall(r"^\| .*", section, re.MULTILINE)
        assert rows
        for row in rows:
            *_, code, tests, _ = row.split("|")
            assert "](../" in code and "](../test/" in tests, row


@pytest.mark.parametrize("source", [reference_page, api_page], ids=lambda x: x.PAGE.name)
def test_a_generated_page_is_current(source):
    assert source.PAGE.read_text() == source.page(), "run `make reference-page`"


def test_each_option_has_a_row():
    rows = re.findall(r"^\| `([a-z_]+)` \|", prose(ROOT / "docs/options.md"), re.MULTILINE)
    assert sorted(rows) == sorted(field.name for field in fields(Options))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_prose_fits_in_100_columns(page):
    assert [x for x in prose(page).splitlines() if len(x) > 100 and not x.startswith("|")] == []
