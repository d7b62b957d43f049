"""Chooses the front end for what a Session is given. Each takes a while to import."""

import os
from collections.abc import Callable
from inspect import getattr_static
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from xdsl.dialects.builtin import ModuleOp

from transroad.frontends import ir
from transroad.frontends.source import Declaration, Source
from transroad.frontends.torch.internals import uncompiled
from transroad.frontends.torch.tracing import snapshot
from transroad.frontends.torch.tracing.modes import Peers
from transroad.live.trap import is_trapped
from transroad.support.errors import Error

if TYPE_CHECKING:
    from transroad.frontends.torch.training.source import LossSource

_STOCK_FUNCTIONS = [getattr_static(x, "__torch_function__") for x in (Tensor, nn.Parameter)]


def open_source(
    source: object,
    place: torch.device,
    strict: bool,
    peers: Peers,
    dynamic_shapes: Any,
) -> tuple[Source, list[Declaration]]:
    """Also gives the variables that it needs."""
    if dynamic_shapes is not None and not isinstance(source, nn.Module):
        raise Error("only an nn.Module takes dynamic_shapes", hint="other sources have theirs")
    if isinstance(source, nn.Module | ExportedProgram):
        from transroad.frontends.torch.module import ModuleSource

        program = source if isinstance(source, ExportedProgram) else None
        module = uncompiled(source if isinstance(source, nn.Module) else source.module())
        declarations = declarations_of(module)
        return ModuleSource(module, place, strict, peers, dynamic_shapes, program), declarations
    if isinstance(source, str | os.PathLike):
        source = Path(source)
    is_onnx = isinstance(source, Path) and source.suffix.lower() == ".onnx"
    if is_onnx or type(source).__name__ == "ModelProto":
        from transroad.frontends.onnx.source import open_model

        return open_model(source, place)  # type: ignore[arg-type]
    if isinstance(source, Path):
        source = ir.read_module(source)
    if isinstance(source, ModuleOp):
        return ir.open_module(source, place)
    hint = "give an nn.Module, an ExportedProgram, an ONNX model, a ModuleOp or a path"
    raise Error(f"cannot make a graph of a {type(source).__name__}", hint=hint)


def open_loss(
    model: nn.Module, loss_fn: Callable[..., Any], place: torch.device, strict: bool, peers: Peers
) -> "LossSource":
    from transroad.frontends.torch.training.source import LossSource

    return LossSource(model, loss_fn, place, strict, peers)


def declarations_of(module: nn.Module) -> list[Declaration]:
    """A trace sees a variable as a plain tensor, so its class must not change what functions do."""
    for name, tensor in snapshot.own_tensors(module).items():
        is_stock = getattr_static(type(tensor), "__torch_function__") in _STOCK_FUNCTIONS
        if not (is_stock or is_trapped(tensor) or nn.parameter.is_lazy(tensor)):
            raise Error(
                f"{name!r} is a {type(tensor).__name__}, whose __torch_function__ a Session "
                "cannot follow",
                hint="give an ordinary tensor or one that torchao has quantized, "
                "or use torch.compile",
            )
    return snapshot.declarations_of(module)
