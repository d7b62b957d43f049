"""Parses and checks a saved trace."""

from collections.abc import Callable, Mapping
from hashlib import sha256

import torch
from xdsl.dialects.builtin import ModuleOp

from transroad.dialects import flat, ge
from transroad.dialects.attributes import RefType
from transroad.dialects.text import parse
from transroad.engine.cache import DiskCache
from transroad.engine.loader import check_types
from transroad.frontends.ir import plain_module, standalone_trace
from transroad.frontends.source import CallingConvention, Trace, only_function
from transroad.runtime.variables.variable import StoredVariable
from transroad.saving.archive import altered
from transroad.saving.manifest import Malformed
from transroad.saving.source import check_runs_no_code
from transroad.support.errors import Error
from transroad.support.library_call import OWN_OPERATORS
from transroad.support.utils.collector import collector_paused


@collector_paused()
def read_trace(
    text: bytes,
    label: str,
    convention: CallingConvention,
    variables: Mapping[str, StoredVariable],
    place: torch.device,
    strict: bool,
) -> Trace:
    module = _parsed(text, label)
    if missing := ge.declared_variables(module).keys() - variables.keys():
        raise Malformed(f"there is no variable {min(missing)!r}")
    check_types(module, variables)
    if strict:
        for op in module.walk():
            if isinstance(op, ge.LibraryOp) and op.operator.data not in OWN_OPERATORS:
                hint = "without strict=True, it runs through PyTorch"
                raise Error(f"it calls {op.operator.data}", hint=hint)
    check_runs_no_code(module)
    _check_function(module, convention, len(convention.outputs))
    return standalone_trace(module, convention, place)


def read_after_loading(read: Callable[[], Trace], label: str) -> Trace:
    try:
        return read()
    except Malformed as error:
        raise altered(label, f"its manifest makes no sense ({error})") from None


def read_signature(
    text: str, label: str, convention: CallingConvention, place: torch.device
) -> Trace:
    module = plain_module(parse(text, label))
    _check_function(module, convention, results=0)
    return standalone_trace(module, convention, place)


def _parsed(text: bytes, label: str) -> ModuleOp:
    """To parse and verify takes many times as long as to fetch the result from the disk cache."""

    def make() -> bytes:
        return flat.to_bytes(plain_module(parse(text, label)))

    key, module = f"parse {label!r} {sha256(text).hexdigest()}", ModuleOp([])
    flat.restore(module, DiskCache.from_environment().remember(key, make))
    return module


def _check_function(module: ModuleOp, convention: CallingConvention, results: int) -> None:
    type = only_function(module).function_type
    listed = len(convention.inputs) + len(convention.constants), results
    if listed != (len(type.inputs), len(type.outputs)):
        raise Malformed("a function does not have the inputs and outputs that are listed")
    if any(isinstance(x, RefType) for x in type.inputs.data[len(convention.inputs) :]):
        raise Malformed("a function writes to one of its constants")
