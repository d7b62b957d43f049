"""Each op of a kernel's body means what it does in PyTorch, at the edges too."""

import math

import pytest
import torch
from torch.testing import assert_close

from helpers.kernel_text import parse_kernel

FLOATS = [0.0, -0.0, 1e-6, 0.5, -0.5, 1.0, 1.5, 2.5, -3.0, 7.0, 21.0, math.inf, -math.inf, math.nan]
TYPES = {"f32": torch.float32, "f64": torch.float64}
TYPES |= {"i8": torch.int8, "i32": torch.int32, "i64": torch.int64}
SAME_NAMES = "exp expm1 log log1p sqrt rsqrt tanh erf sin cos floor ceil trunc"
UNARY = {
    "arith.negf": torch.neg,
    "math.absf": torch.abs,
    "math.roundeven": torch.round,
    **{f"math.{name}": getattr(torch, name) for name in SAME_NAMES.split()},
}
BINARY = {
    "arith.addf": torch.add,
    "arith.subf": torch.sub,
    "arith.mulf": torch.mul,
    "arith.divf": torch.div,
    "arith.maximumf": torch.maximum,
    "arith.minimumf": torch.minimum,
    "math.powf": torch.pow,
    "kernel.fmod": torch.fmod,
}
INTEGER = {
    "arith.addi": torch.add,
    "arith.subi": torch.sub,
    "arith.muli": torch.mul,
    "arith.divsi": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "arith.remsi": torch.fmod,
    "arith.maxsi": torch.maximum,
    "arith.minsi": torch.minimum,
    "arith.andi": torch.bitwise_and,
    "arith.ori": torch.bitwise_or,
    "arith.xori": torch.bitwise_xor,
}


def apply(run, source, results, a, b=None, prefix=""):
    """Each of `results` is `(type, text of an op on %a and %b)`, and gives one output."""
    size, b = len(a), a if b is None else b
    outputs = ", ".join(f"%out{n}: {type}[{size}]" for n, (type, _) in enumerate(results))
    func = parse_kernel(
        f"(%as: {source}[{size}], %bs: {source}[{size}]) -> ({outputs}) pointwise [d0 < {size}]",
        f"%a = kernel.load %as at [d0] : {source}\n%b = kernel.load %bs at [d0] : {source}\n"
        + prefix
        + "".join(f"\n%r{n} = {op}" for n, (_, op) in enumerate(results))
        + "".join(f"\nkernel.store %out{n}, %r{n} at [d0]" for n in range(len(results))),
    )
    return run(func, a, b)


def pairs(values, others, dtype):
    return torch.cartesian_prod(
        *(torch.tensor(v, dtype=dtype) for v in (values, others))
    ).T.contiguous()


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_float_ops(run, type):
    a, b = pairs(FLOATS, FLOATS, TYPES[type])
    ops = [f"{name} %a" for name in UNARY] + [f"{name} %a, %b" for name in BINARY]
    expected = [f(a) for f in UNARY.values()] + [f(a, b) for f in BINARY.values()]
    found = apply(run, type, [(type, f"{op} : {type}") for op in ops], a, b)
    tolerance = 16 * torch.finfo(a.dtype).eps
    by_op = (dict(zip(ops, results, strict=True)) for results in (found, expected))
    assert_close(*by_op, rtol=tolerance, atol=0, equal_nan=True)
    assert found[0][a == 0].signbit().equal(~a[a == 0].signbit())


@pytest.mark.parametrize("type", ["i8", "i32", "i64"])
def test_integer_ops(run, type):
    most = torch.iinfo(TYPES[type]).max
    a, b = pairs([-most, -7, -1, 0, 6, 7, most], [-7, -2, 1, 2, 3, most], TYPES[type])
    ops = [f"{name} %a, %b" for name in INTEGER] + ["math.absi %a"]
    found = apply(run, type, [(type, f"{op} : {type}") for op in ops], a, b)
    assert_close(found, [f(a, b) for f in INTEGER.values()] + [a.abs()])


@pytest.mark.parametrize(
    ("type", "op", "predicates", "values"),
    [
        ("f32", "cmpf", "oeq une olt ole", FLOATS),
        ("i64", "cmpi", "eq ne slt sle", [-2, 0, 1 << 40]),
    ],
)
def test_comparisons(run, type, op, predicates, values):
    a, b = pairs(values, values, TYPES[type])
    results = [("i1", f"arith.{op} {name}, %a, %b : {type}") for name in predicates.split()]
    assert_close(apply(run, type, results, a, b), [a == b, a != b, a < b, a <= b])


def test_booleans(run):
    a, b = pairs([False, True], [False, True], torch.bool)
    results = [("i1", f"arith.{op} %a, %b : i1") for op in ("andi", "ori", "xori")] + [
        ("i1", "arith.xori %a, %true : i1"),
        ("i1", "arith.select %a, %b, %true : i1"),
        ("f32", "arith.uitofp %a : i1 to f32"),
        ("i64", "arith.extui %a : i1 to i64"),
        ("i32", "arith.extsi %a : i1 to i32"),
    ]
    found = apply(run, "i1", results, a, b, "%true = arith.constant true")
    assert_close(found, [a & b, a | b, a ^ b, ~a, b | ~a, a.float(), a.long(), -a.int()])


def test_integer_casts(run):
    a = torch.tensor([-128, -3, 0, 2, 127], dtype=torch.int8)
    casts = (
        ("extsi", "i64"),
        ("extui", "i32"),
        ("sitofp", "f64"),
        ("uitofp", "f32"),
        ("trunci", "i1"),
    )
    found = apply(run, "i8", [(to, f"arith.{op} %a : i8 to {to}") for op, to in casts], a)
    unsigned = a.view(torch.uint8)
    assert_close(found, [a.long(), unsigned.int(), a.double(), unsigned.float(), a % 2 == 1])


def test_narrowing_rounds_to_nearest_even(run):
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, 1e-40])
    a = torch.cat([torch.tensor(FLOATS), ties, torch.randn(500)])
    results = [(to, f"arith.truncf %a : f32 to {to}") for to in ("bf16", "f16")]
    found = apply(run, "f32", results, a)
    assert_close(found, [a.bfloat16(), a.half()], rtol=0, atol=0, equal_nan=True)


def test_every_bfloat16_widens_exactly(run):
    a = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16).view(torch.bfloat16)
    found = apply(run, "bf16", [("f32", "arith.extf %a : bf16 to f32")], a)
    assert_close(found, a.float(), rtol=0, atol=0, equal_nan=True)


def test_a_whole_quotient_is_not_rounded_down(run):
    b = torch.arange(1.0, 200.0)
    quotient = "%q = arith.divf %a, %b : f32"
    found = apply(run, "f32", [("i32", "arith.fptosi %q : f32 to i32")], 7 * b, b, quotient)
    assert (found == 7).all()


def test_constants_keep_every_bit(run):
    constants = [
        ("f64", "0.1", torch.tensor(0.1, dtype=torch.float64)),
        ("f32", "-0.0", torch.tensor(-0.0)),
        ("f32", "1.0e-40", torch.tensor(1e-40)),
        ("f32", "0xFF800000", torch.tensor(-math.inf)),
        ("f32", "-3.4028234663852886e+38", torch.tensor(torch.finfo().min)),
        ("bf16", "1.0e-09", torch.tensor(1e-9).bfloat16()),
        ("f16", "0.1", torch.tensor(0.1).half()),
        ("i64", "-9223372036854775808", torch.tensor(-(1 << 63))),
        ("i8", "-128", torch.tensor(-128, dtype=torch.int8)),
    ]
    results = [(type, f"arith.constant {text} : {type}") for type, text, _ in constants]
    found = apply(run, "f32", results, torch.zeros(1))
    expected = [value.reshape(1) for *_, value in constants]
    assert_close([t.view(torch.uint8) for t in found], [t.view(torch.uint8) for t in expected])


def test_a_literal_takes_the_type_of_the_other_operand(run):
    a = torch.tensor([-128, -7, 7, 100], dtype=torch.int8)
    ops = "muli %a, %c", "divsi %a, %c", "remsi %c, %a", "subi %c, %a", "muli %c, %c"
    results = [("i8", f"arith.{op} : i8") for op in ops]
    found = apply(run, "i8", results, a, prefix="%c = arith.constant -20 : i8")
    c = torch.full_like(a, -20)
    assert_close(found, [a * c, a.div(c, rounding_mode="trunc"), c.fmod(a), c - a, c * c])


@pytest.mark.parametrize("name", ["erf", "tanh"])
def test_the_curves_of_gelu(run, name):
    """Under an added 1 they are cheap approximations. Any other use gets the precise function."""
    edges = torch.tensor([0, 1e-30, 1e-6, 50, 1e30, torch.inf, torch.nan])
    x = torch.cat([torch.linspace(-6, 6, 4001), edges, -edges])
    exact = getattr(x.double(), name)()
    for addend, tolerances in (1.0, {"atol": 3e-7, "rtol": 0}), (0.0, {"atol": 0, "rtol": 1e-6}):
        func = parse_kernel(
            f"(%x: f32[{len(x)}]) -> (%y: f32[{len(x)}]) pointwise [d0 < {len(x)}]",
            f"%a = kernel.load %x at [d0] : f32\n%b = math.{name} %a : f32\n"
            f"%c = arith.constant {addend} : f32\n%d = arith.addf %b, %c : f32\n"
            "kernel.store %y, %d at [d0]",
        )
        assert_close(run(func, x).double(), exact + addend, equal_nan=True, **tolerances)
