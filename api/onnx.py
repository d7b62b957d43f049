"""A standard ONNX backend: `prepare(model).run(inputs)`, on NumPy arrays."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx.backend.base import Backend, BackendRep, namedtupledict

from transroad.frontends.named import array_of, tensor_of
from transroad.frontends.onnx.boundary import TypedOutputs
from transroad.frontends.onnx.model import Model
from transroad.frontends.onnx.tensors import code_of
from transroad.runtime.tensors.forms import dtype_of
from transroad.session import Session
from transroad.support.errors import Error, InputError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_RUNNERS_OWN = ("rtol", "atol")
"""ONNX's test runner passes its tolerances along with the options."""


class Prepared(BackendRep):
    """From `prepare`. It has a `graph`, and a `session` with the initializers as variables."""

    def __init__(self, model: onnx.ModelProto | str | os.PathLike[str], session: Session):
        self.session, self.graph = session, session.add_graph(model)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """On one array, a list of them, or a dict by name. Results go by position or name."""
        if isinstance(inputs, Mapping):
            results = self.graph(**inputs)
        else:
            results = self.graph(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        own = results.types if isinstance(results, TypedOutputs) else map(dtype_of, results)
        types = (onnx.helper.tensor_dtype_to_np_dtype(code_of(x)) for x in own)
        arrays = (
            array_of(x).astype(type, copy=False) for x, type in zip(results, types, strict=True)
        )
        named: tuple[Any, ...] = namedtupledict("Outputs", self.graph.outputs)(*arrays)
        return named


def _code(name: str, array: Any) -> int:
    tensor_of(array, f"input {name!r}")  # refuses what is not numbers
    code: int = onnx.helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype.newbyteorder("="))
    return code


class TransroadBackend(Backend):
    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> Prepared:
        """`device` is "CPU", "CUDA" or "CUDA:1", and the options are a Session's."""
        options = {name: x for name, x in options.items() if name not in _RUNNERS_OWN}
        return Prepared(model, Session(str(device).lower(), **options))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        """Prepares it, runs it once, and frees it."""
        prepared = cls.prepare(model, device, **options)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, at the option `opset_version`, which is by default the newest."""
        if not isinstance(inputs, Mapping):
            names = [*filter(None, node.input)]
            if len(inputs) != len(names):
                raise InputError(f"expected {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(name, _code(name, x), np.shape(x))
            for name, x in inputs.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opset = options.pop("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, results),
            opset_imports=[onnx.helper.make_opsetid(node.domain, opset)],
        )
        return cls.run_model(model, inputs, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """True for "CPU", and for a CUDA device that is there."""
        kind, _, number = device.lower().partition(":")
        return kind == "cpu" or (kind == "cuda" and int(number or 0) < torch.cuda.device_count())

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        """Whether the device is supported, and the model passes the checks that need no shapes."""
        try:
            Model(model)
        except Error:
            return False
        return cls.supports_device(device)


is_compatible = TransroadBackend.is_compatible
prepare = TransroadBackend.prepare
run_model = TransroadBackend.run_model
run_node = TransroadBackend.run_node
supports_device = TransroadBackend.supports_device
