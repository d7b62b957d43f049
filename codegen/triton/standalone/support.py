"""What standalone source calls on the host. It gets a copy of each function that it needs."""

import ast
import re
from collections.abc import Mapping
from importlib.resources import files
from textwrap import indent

_HOST = '''
def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _device_of(*tensors):
    found = {x.device for x in tensors if isinstance(x, torch.Tensor)}
    _require(len(found) <= 1, f"the tensors are on several devices: {found}")
    usual = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")
    return found.pop() if found else usual


def _checked(what, x, dtype, shape):
    _require(isinstance(x, torch.Tensor), f"{what} must be a tensor, not {type(x).__name__}")
    if (x.dtype, x.shape) != (dtype, shape):
        raise ValueError(f"{what} must be {dtype}{list(shape)}, not {x.dtype}{list(x.shape)}")
    return x.detach()


def _variable(variables, name, dtype, shape):
    _require(name in variables, f"variables has no {name!r}, which is {dtype}{list(shape)}")
    return _checked(f"the variable {name!r}", variables[name], dtype, shape)


def _data(text, dtype, shape, device):
    return torch.frombuffer(bytearray.fromhex(text), dtype=dtype).view(shape).to(device)


def _strided(x, strides, copy=False):
    if x.stride() == strides and not copy:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _tiled(x, tiles, order):
    """Pads each axis to whole tiles, splits it in two, and puts the halves in this order."""
    padded = x.new_zeros([n + -n % tile for n, tile in zip(x.shape, tiles)])
    padded[tuple(map(slice, x.shape))] = x
    halves = [half for n, tile in zip(padded.shape, tiles) for half in (n // tile, tile)]
    return padded.view(halves).permute(order).contiguous()


def _untiled(x, tiles, order, shape):
    halves = [half for n, tile in zip(shape, tiles) for half in (-(-n // tile), tile)]
    split = x.reshape([halves[at] for at in order]).permute([*map(order.index, range(len(order)))])
    return split.reshape([n + -n % tile for n, tile in zip(shape, tiles)])[tuple(map(slice, shape))]


def _prepare_descriptors(*matrices):
    """Triton asks its allocator for the memory to which a kernel writes its tensor descriptors."""
    _require(all(x.data_ptr() % 16 == 0 for x in matrices), "a matrix is not aligned to 16 bytes")
    triton.set_allocator(lambda size, *_: matrices[0].new_empty(size, dtype=torch.int8))


def _raise_faults(status, faults):
    """A kernel writes the number of its check that failed to its status word."""
    for number, own in zip(status.tolist(), faults):
        if number and own[number - 1] == "index":
            raise IndexError("index out of range")
        if number:
            raise ZeroDivisionError("an integer was divided by zero")


def _operator(name):
    found = torch.ops
    for part in name.split("."):
        found = getattr(found, part)
    is_operator = hasattr(found, "overloads") or hasattr(found, "overloadpacket")
    _require(is_operator, f"{name} is no operator")
    return found


def _flattened(result):
    if isinstance(result, (list, tuple)):
        return [leaf for item in result for leaf in _flattened(item)]
    return [result]


def _write(buffers, result, positions=None):
    found = _flattened(result)
    chosen = [found[at] for at in positions] if positions else [x for x in found if x is not None]
    for buffer, x in zip(buffers, chosen, strict=True):
        buffer.copy_(_checked("an operator's result", x, buffer.dtype, buffer.shape))
'''

_INTERPRETER_HEAD = """\
# Under TRITON_INTERPRET=1, this mends what Triton's interpreter lacks or gets wrong.
if triton.knobs.runtime.interpret:
    from functools import partial

    import numpy as np
    from triton.runtime import interpreter

    _BUILDER = interpreter.interpreter_builder
"""
_PATCHES = {
    "_BUILDER.binary_op = _binary_op": r"[<>]|[=!]=",
    "libdevice = Libdevice()": r"libdevice\.",
    "_BUILDER.cast_impl, _BUILDER.create_dot = _cast, _dot": r"bfloat16|float8",
    "_BUILDER.create_fp_to_fp = _convert_fp8": r"float8",
    "interpreter.ReduceOps.apply_impl = _reduce_by_halves": r"tl\.reduce\(",
}
"""Each with what a kernel that needs it has in its source."""
GLOBALS = ("torch", "np", "partial", "interpreter", "Libdevice")


def host_functions(source: str) -> list[str]:
    return _needed(
        {x.split()[1].partition("(")[0]: x for x in _HOST.strip().split("\n\n\n")}, source
    )


def interpreter_patches(kernels: str) -> str:
    lines = "\n".join(line for line, sign in _PATCHES.items() if re.search(sign, kernels))
    if not lines:
        return ""
    text = files("transroad.codegen.triton").joinpath("interpreter_patches.py").read_text("utf-8")
    definitions = {
        node.name: ast.unparse(_without_annotations(node))
        for node in ast.parse(text).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    }
    return "\n".join(
        [_INTERPRETER_HEAD, indent("\n\n".join([*_needed(definitions, lines), lines]), "    ")]
    )


def _needed(definitions: Mapping[str, str], source: str) -> list[str]:
    """Those that `source` mentions, and that those do in turn."""
    found, texts = set[str](), [source]
    for text in texts:
        for name in {*re.findall(r"(?<![\w.])\w+", text)} & definitions.keys() - found:
            found.add(name)
            texts.append(definitions[name])
    return [text for name, text in definitions.items() if name in found]


def _without_annotations(definition: ast.AST) -> ast.AST:
    for node in ast.walk(definition):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return definition
