"""Bad input ends `transroad-opt` with a message, and leaves the output file alone."""

import re
import tempfile
from pathlib import Path

import pytest

from transroad.tools.opt import main
from transroad.transforms.simplification.recover import Recover

GOOD = (Path(__file__).parents[2] / "examples/mlp.mlir").read_bytes()


@pytest.fixture
def output(tmp_path):
    path = tmp_path / "out.mlir"
    path.write_text("precious")
    return path


def run(output, source, *flags):
    path = output.with_name("in.mlir")
    if source is not None:
        path.write_bytes(source)
    main([str(path), "-o", str(output), *flags])
    return output.read_text()


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        (None, "", "No such file"),
        (b"", "", "in.mlir:1:1"),
        (b"func.func @f( {", "", "in.mlir:1:15"),
        ("// caf\N{LATIN SMALL LETTER E WITH ACUTE}".encode("latin-1"), "", "1:7: not UTF-8 text"),
        (GOOD + GOOD[GOOD.index(b"func.func") :], "", "in.mlir:21:1: @mlp is defined twice"),
        (GOOD.replace(b"%bias : tensor<?x256", b"%bias : tensor<?x25"), "", "in.mlir:15:"),
        (GOOD.replace(b"%product =", b"%product = ge.nope //"), "", "in.mlir:13:"),
        (GOOD.replace(b"%product = ge.", b"ge.no"), "", "in.mlir:13:"),
        (
            GOOD.replace(b"ge.matmul %x,", b"ge.matmul %x //"),
            "",
            "in.mlir:13:3: Expected",
        ),
        (GOOD.rstrip(b"}\n"), "", "the } that ends this body"),
        (b"# a note\n" + GOOD, "", "a comment starts with //"),
        (GOOD.replace(b"ge.add", b"arith.addf"), "-p compile", "15:3: arith.addf is no op of a"),
        (b"module {" * 1000, "", "nested too deeply"),
        (GOOD.replace(b"ge.maximum", b"ge.exp"), "", "in.mlir:17:3: ge.exp"),
        (GOOD, "-p fuze", "did you mean 'fuse'"),
        (GOOD, "-p compile{", "Expected argument name"),
        (GOOD, "-p compile{speed=1}", "speed"),
        (GOOD, "-p compile{target=z80}", "unknown target 'z80'"),
        (GOOD, "-p fuse -t llvm{target=sm_90}", "known: avx2, avx512, avx512_bf16, amx, neon"),
        (GOOD, "-t triton", "there is no kernel to print"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_bad_input(source, flags, message, output):
    with pytest.raises(SystemExit) as exit:
        run(output, source, *flags.split())
    assert exit.value.code.startswith("transroad-opt: error: ")
    assert message in exit.value.code
    assert exit.value.code.count("\n") <= 5  # at most a quoted line and its caret are added
    assert output.read_text() == "precious"


@pytest.mark.parametrize(
    "source",
    [
        "\N{BYTE ORDER MARK}".encode() + GOOD.replace(b"\n", b"\r\n"),
        GOOD.replace(b"\n", b"\r"),
        GOOD.replace(b"  ", b"\t"),
        GOOD.rstrip(),
        GOOD + "// caf\N{LATIN SMALL LETTER E WITH ACUTE} {{{".encode(),
    ],
    ids=["windows", "old mac", "tabs", "no last newline", "accents"],
)
def test_a_file_as_people_save_it(output, source):
    assert run(output, source) == run(output, GOOD)


@pytest.mark.parametrize(
    ("old", "new", "hint"),
    [
        (b"ge.maximum", b"ge.maximun", "did you mean 'ge.maximum'"),
        (b"ge.matmul %x,", b"ge.matmul %x", "ge.matmul: `[..., M, K]"),
        (b"ge.maximum", b"ge.exp", "ge.exp"),
    ],
)
def test_a_mistake_has_a_place_and_a_hint(output, old, new, hint):
    with pytest.raises(SystemExit, match=rf"(?s)in.mlir:\d+:\d+: .*hint: {re.escape(hint)}"):
        run(output, GOOD.replace(old, new))


@pytest.mark.parametrize("passes", ["canonicalize,recover,fuse", "compile"])
@pytest.mark.parametrize("crashes", [False, True])
def test_a_faulty_pass_is_named_and_reproduced(output, monkeypatch, passes, crashes):
    def apply(self, ctx, op):
        product = next(x for x in op.walk() if x.name == "ge.matmul")
        product.operands[2 if crashes else 0] = product.result

    monkeypatch.setattr(Recover, "apply", apply)
    monkeypatch.setattr(tempfile, "tempdir", str(output.parent))
    with pytest.raises(SystemExit, match="internal error: the pass recover failed") as exit:
        run(output, GOOD, "-p", passes)
    assert output.read_text() == "precious"
    reproducer = Path(exit.value.code.rpartition("reproducer ")[2]).read_bytes()
    assert reproducer.startswith(b"// RUN: transroad-opt %s -p 'recover'")
    with pytest.raises(SystemExit, match="the pass recover failed"):
        run(output, reproducer, "-p", "recover")


def test_the_output_may_be_the_input(output):
    output.write_bytes(GOOD)
    main([str(output), "-o", str(output), "-p", "compile"])
    assert "task.launch" in output.read_text()


@pytest.mark.parametrize("flags", ["-p compile -t triton", "--verify-diagnostics"])
def test_only_ir_may_replace_the_input(output, flags):
    output.write_bytes(GOOD)
    (link := output.with_name("link")).symlink_to(output)
    with pytest.raises(SystemExit, match="link is the input"):
        main([str(output), "-o", str(link), *flags.split()])
    assert output.read_bytes() == GOOD
