"""Products with codes and with int8, as compiled, agree with the reference engine."""

import pytest
import torch
from compiled.cases import MMA, PIPELINED, WGMMA
from compiled.engine import checked_engine
from torch import nn

import transroad
from helpers.engines import Comparison
from helpers.gpu_quantized import (
    FP8,
    INT4,
    INT8,
    integer_convolution,
    integer_linear,
    linear,
    random_codes,
    tolerance,
)
from helpers.quantized import extremes
from transroad.codegen.triton.variants import GENERAL
from transroad.support.dtypes import DType

F32, BF16 = DType.float32, DType.bfloat16

PRODUCTS = {
    "few_rows_of_int8": (3, 70, 832, INT8, F32, MMA),
    "one_row_of_int4": (1, 70, 416, INT4, F32, MMA),
    "few_rows_of_fp8": (16, 40, 288, FP8, F32, MMA),
    "few_rows_with_zero_points": (5, 33, 301, ("int4", 32, None), F32, MMA),
    "many_rows_of_int8": (120, 60, 256, INT8, F32, WGMMA),
    "many_rows_of_int4": ("m", 64, 160, INT4, F32, WGMMA),
    "many_rows_of_fp8": (120, 60, 128, FP8, F32, MMA),
    "few_rows_decode_int4": (2, 70, 800, INT4, BF16, WGMMA),
    "many_rows_decode_uint8": (120, 120, 448, ("uint8", 64, None), BF16, WGMMA),
    "many_rows_decode_fp8": ("m", 120, 288, FP8, BF16, WGMMA),
}


def assert_has(engine, *ops):
    text = "".join(executable.text for executable in engine.executables.values())
    assert [op for op in ops if f'"{op}"' not in text] == []


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_codes(name):
    """On a GPU of one processor, so that many rows get the largest tile."""
    *sizes, form, dtype, dot = PRODUCTS[name]
    engine = checked_engine(processors=1)
    comparison = Comparison(linear(*sizes, form, dtype), engine())
    comparison.check(random_codes, tolerance(form, dtype), m=131)
    assert_has(engine, dot, PIPELINED)


@pytest.mark.parametrize("rounds", [False, True])
def test_the_general_variant_of_a_product_with_codes(rounds):
    def misaligned(x):
        return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)

    engine, module = checked_engine(), linear(3, 20, 300, INT4, rounds=rounds, is_variable=False)
    Comparison(module, engine(), allocate=misaligned).check(random_codes, tolerance(INT4))
    assert any(variant == GENERAL for _, variant in engine.executables)


def test_a_product_with_codes_in_parts(monkeypatch):
    monkeypatch.setattr("transroad.transforms.algorithms.split_sums.LARGE_WEIGHT_BYTES", 0)
    engine = checked_engine()
    Comparison(linear(2, 64, 768, INT4), engine()).check(random_codes, tolerance(INT4))
    assert any(plan.func.domain.get("k") == 256 for plan, _ in engine.executables)


@pytest.mark.parametrize(
    ("rows", "depth", "dot"), [(2, 624, MMA), ("m", 624, WGMMA), (70, 147, WGMMA)]
)
def test_a_product_of_int8(rows, depth, dot):
    engine = checked_engine()
    Comparison(integer_linear(rows, 40, depth), engine()).check(extremes, tolerance=0, m=70)
    assert_has(engine, dot)


def test_a_convolution_of_int8():
    engine = checked_engine()
    Comparison(integer_convolution(2, 32, 40, 6), engine()).check(extremes, tolerance=0)
    assert_has(engine, WGMMA)


@pytest.mark.parametrize("precision", ["int4", "fp8"])
def test_a_quantized_step(precision):
    """It encodes the weights, and its backward pass sums across their groups."""

    def losses(engine):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 40))
        session = transroad.Session(engine=engine, precision=precision, keep_master=True)
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.5), torch.randn(5, 64)
        step = session.add_train_step(model, lambda m, x: m(x).square().mean(), optimizer)
        return [step(x) for _ in range(2)]

    torch.testing.assert_close(losses(checked_engine()), losses("reference"), rtol=1e-2, atol=0)
