"""Kernels written as IR text, with the shapes that transformers give them."""

import re

from transroad.dialects import kernel, text
from transroad.transforms.running import run_passes
from transroad.transforms.scheduling.gpu import SelectGpuSchedules


def parse_kernel(signature, body, name="test"):
    """`signature` writes `%x: f32[n]` for a buffer of `n` elements."""
    signature = re.sub(r": (\w+)\[([^]]*)\]", r": !kernel.buffer<\1, \2>", signature)
    module = text.parse(f"kernel.func @{name}{signature} {{\n{body}\n}}")
    run_passes(module, [SelectGpuSchedules()])
    (func,) = kernel.kernels(module).values()
    return func


def sizes(*typical):
    return f"sizes [{', '.join(f's{n} = {v}' for n, v in enumerate(typical))}]" if typical else ""


def load(name, offset, dtype):
    """Defines `%<name>32`."""
    if dtype == "f32":
        return f"%{name}32 = kernel.load %{name} at [{offset}] : f32"
    return f"""%{name}16 = kernel.load %{name} at [{offset}] : {dtype}
        %{name}32 = arith.extf %{name}16 : {dtype} to f32"""


def store(value, offset, dtype):
    if dtype == "f32":
        return f"kernel.store %out, %{value} at [{offset}]"
    return f"""%narrow = arith.truncf %{value} : f32 to {dtype}
        kernel.store %out, %narrow at [{offset}]"""


def add_bias(rows, width, dtype, typical=()):
    span = f"{dtype}[{rows}*{width}]"
    return parse_kernel(
        f"(%x: {span}, %bias: {dtype}[{width}]) -> (%out: {span}) "
        f"pointwise [d0 < {rows}, d1 < {width}] {sizes(*typical)}",
        f"""{load("x", f"{width}*d0 + d1", dtype)}
        {load("bias", "d1", dtype)}
        %sum = arith.addf %x32, %bias32 : f32
        {store("sum", f"{width}*d0 + d1", dtype)}""",
        "add_bias",
    )


def layer_norm(rows, width, dtype, typical=()):
    span, vector = f"{dtype}[{rows}*{width}]", f"{dtype}[{width}]"
    return parse_kernel(
        f"(%x: {span}, %gain: {vector}, %bias: {vector}) -> (%out: {span}) "
        f"reduction [d0 < {rows}, r0 < {width}] {sizes(*typical)}",
        f"""{load("x", f"{width}*d0 + r0", dtype)}
        {load("gain", "r0", dtype)}
        {load("bias", "r0", dtype)}
        %width = kernel.index at [{width}] : i64
        %count = arith.sitofp %width : i64 to f32
        %sum = kernel.reduce "sum" %x32 : f32
        %mean = arith.divf %sum, %count : f32
        %centred = arith.subf %x32, %mean : f32
        %square = arith.mulf %centred, %centred : f32
        %squares = kernel.reduce "sum" %square : f32
        %variance = arith.divf %squares, %count : f32
        %epsilon = arith.constant 1.0e-05 : f32
        %safe = arith.addf %variance, %epsilon : f32
        %scale = math.rsqrt %safe : f32
        %normal = arith.mulf %centred, %scale : f32
        %scaled = arith.mulf %normal, %gain32 : f32
        %shifted = arith.addf %scaled, %bias32 : f32
        {store("shifted", f"{width}*d0 + r0", dtype)}""",
        "layer_norm",
    )


def linear(m, n, k, dtype, typical=(), gelu=False, transposed=True, tf32=False):
    """`x @ weight.T + bias`, or with `transposed=False`, `x @ weight + bias`."""
    activation = """%root_half = arith.constant 0.70710678 : f32
        %half = arith.constant 0.5 : f32
        %one = arith.constant 1.0 : f32
        %scaled = arith.mulf %biased, %root_half : f32
        %erf = math.erf %scaled : f32
        %gate = arith.addf %erf, %one : f32
        %halved = arith.mulf %biased, %half : f32
        %gelu = arith.mulf %halved, %gate : f32"""
    return parse_kernel(
        f"(%x: {dtype}[{m}*{k}], %weight: {dtype}[{n}*{k}], %bias: {dtype}[{n}]) "
        f"-> (%out: {dtype}[{m}*{n}]) contraction [m < {m}, n < {n}, k < {k}] {sizes(*typical)}",
        f"""%a = kernel.load %x at [{k}*m + k] : {dtype}
        %b = kernel.load %weight at [{f"{k}*n + k" if transposed else f"{n}*k + n"}] : {dtype}
        %product = kernel.contract %a, %b {"tf32" * tf32} : ({dtype}, {dtype}) -> f32
        {load("bias", "n", dtype)}
        %biased = arith.addf %product, %bias32 : f32
        {activation * gelu}
        {store("gelu" if gelu else "biased", f"{n}*m + n", dtype)}""",
        "linear",
    )


def attention(batch, heads, m, j, k, n, dtype, typical=(), biased=False, causal=False):
    """Tensors lie as `[batch, token, head, feature]`, and the bias as `[batch, m, j]`.

    The second output is the log-sum-exp, `[batch, head, m]`.
    """

    def buffer(tokens, width):
        return f"{dtype}[{batch}*{tokens}*{heads}*{width}]"

    def at(token, tokens, feature, width):
        return f"((d0*{tokens} + {token})*{heads} + d1)*{width} + {feature}"

    operands = "%q, %k, %v" + ", %b" * biased
    return parse_kernel(
        f"(%query: {buffer(m, k)}, %key: {buffer(j, k)}, %value: {buffer(j, n)}"
        + f", %bias: {dtype}[{batch}*{m}*{j}]" * biased
        + f") -> (%out: {buffer(m, n)}, %lse: f32[{batch}*{heads}*{m}]) attention "
        f"[d0 < {batch}, d1 < {heads}, m < {m}, n < {n}, k < {k}, j < {j}] {sizes(*typical)}",
        f"""%q = kernel.load %query at [{at("m", m, "k", k)}] : {dtype}
        %k = kernel.load %key at [{at("j", j, "k", k)}] : {dtype}
        %v = kernel.load %value at [{at("j", j, "n", n)}] : {dtype}
        {f"%b = kernel.load %bias at [(d0*{m} + m)*{j} + j] : {dtype}" * biased}
        %mixed, %log = kernel.attend {operands} scale 0.25 {"causal" * causal}
            : ({", ".join([dtype] * (3 + biased))}) -> (f32, f32)
        {store("mixed", at("m", m, "n", n), dtype)}
        kernel.store %lse, %log at [(d0*{heads} + d1)*{m} + m]""",
        "attention",
    )
