"""The form of the generated source."""

import ast
import subprocess
import sys
from textwrap import dedent, indent

import pytest
import torch
from xdsl.dialects.builtin import StringAttr

from helpers.kernel_text import add_bias, attention, layer_norm, linear, parse_kernel
from transroad.codegen.triton.emitter import TritonKernel, triton_source
from transroad.codegen.triton.variants import GENERAL, Variant
from transroad.support.errors import Error
from transroad.support.target import SM90


def test_contiguous_axes_need_no_division():
    source = triton_source([add_bias("s0", 384, "f32", [1024])], SM90)
    expected = """
        pid = tl.program_id(0)
        i = pid * BLOCK_I + tl.arange(0, BLOCK_I)
        i_mask = i < 384 * s0
        x32 = tl.load(x_ptr + i, mask=i_mask, other=0)
        d1 = i % 384
        bias32 = tl.load(bias_ptr + d1, mask=i_mask, other=0)
    """
    assert indent(dedent(expected), "    ") in source


def test_whole_tiles_need_no_masks():
    assert "mask" not in triton_source([linear(1024, 384, 384, "bf16")], SM90)


def test_a_resident_row_is_loaded_once():
    source = triton_source([layer_norm(1024, 384, "f32")], SM90)
    assert source.count("tl.load(x_ptr") == 1
    assert "for " not in source


def test_queries_are_loaded_outside_the_loop():
    source = triton_source([attention(8, 12, 128, 128, 32, 32, "bf16")], SM90)
    assert source.index("(query_ptr +") < source.index("for j_start") < source.index("(key_ptr +")


@pytest.mark.parametrize(
    ("sizes", "variant"),
    [
        ((32, 48), Variant(True, frozenset({"s1"}))),
        ((32, 47), Variant(True)),
        ((1 << 14, 1 << 16), Variant(True, frozenset({"s1"}))),
        ((1 << 15, 1 << 16), GENERAL),
    ],
)
def test_variants_depend_on_strides_and_reach(sizes, variant):
    plan = TritonKernel(add_bias("s0", "s1", "f32", (16, 16)), SM90)
    assert plan.variants.choose(plan.named_sizes(sizes)) == variant


def test_names_stay_names(run):
    func = parse_kernel(
        "(%status: f32[4]) -> (%a.b-c: f32[4]) pointwise [d0 < 4] sizes [s0 = 1]",
        """%tl = kernel.load %status at [d0] : f32
        %for = arith.addf %tl, %tl : f32
        %i = arith.maximumf %for, %tl : f32
        %s0 = arith.addf %i, %tl : f32
        %maximum = arith.maximumf %s0, %s0 : f32
        kernel.store %a.b-c, %maximum at [d0]""",
    )
    func.sym_name = StringAttr('0 "é"):\n    print(1) #')
    assert run(func, torch.ones(4), sizes=[1]).tolist() == [3] * 4
    definitions = ast.parse(triton_source([func, func], SM90)).body[3:]
    assert [d.name for d in definitions] == ["maximum", "v0_print_1", "v0_print_1_1"]


def test_an_unknown_op_is_an_error_with_its_place():
    func = parse_kernel(
        "(%x: f32[4]) -> (%out: f32[4]) pointwise [d0 < 4]",
        "%a = kernel.load %x at [d0] : f32\n%b = math.atan %a : f32\nkernel.store %out, %b at [d0]",
    )
    with pytest.raises(Error, match=r"<string>:3:\d+: .* no spelling for math.atan"):
        triton_source([func], SM90)


@pytest.mark.parametrize(
    ("module", "absent"), [("emitter", "triton"), ("cuda", "torch"), ("interpreter", "torch")]
)
def test_imports(module, absent):
    code = f"import sys, transroad.codegen.triton.{module}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
