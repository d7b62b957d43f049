"""The ways to run a model. Each one builds it, and returns the call that is to be timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import torch
import torch._inductor.config
from torch.utils._pytree import tree_leaves

import transroad
from benchmarks.workloads import Inputs

Run = Callable[[], object]
Contender = Callable[..., Run]
"""Takes a model, its inputs and a device. Ours take transroad's options too."""


def eager(model: torch.nn.Module, inputs: Inputs, device: str) -> Run:
    return partial(model, **inputs)


def compiled(model: torch.nn.Module, inputs: Inputs, device: str, **settings: Any) -> Run:
    run = partial(torch.compile(model, **settings), **inputs)
    run()
    return run


def with_backend(model: torch.nn.Module, inputs: Inputs, device: str, **options: Any) -> Run:
    return compiled(model, inputs, device, backend="transroad", options=options)


def in_session(model: torch.nn.Module, inputs: Inputs, device: str, **options: Any) -> Run:
    graph = transroad.Session(device, **options).add_graph(model, example=((), inputs))
    return partial(graph, **inputs)


def with_symbols(model: torch.nn.Module, inputs: Inputs, device: str, **options: Any) -> Run:
    """A Session in which every size that can be a symbol is one."""
    free = {name: [torch.export.Dim.AUTO] * tensor.ndim for name, tensor in inputs.items()}
    session = transroad.Session(device, **options)
    return partial(session.add_graph(model, example=((), inputs), dynamic_shapes=free), **inputs)


def frozen_inductor(model: torch.nn.Module, inputs: Inputs, device: str) -> Run:
    """Inductor at its fastest: on a GPU, `max-autotune` brings CUDA graphs too."""
    mode = torch._inductor.list_mode_options("max-autotune" if device == "cuda" else "default")
    # Both flags are needed. Dynamo reads the global one to turn the weights into constants, and
    # the option keeps this build apart from plain Inductor's in Dynamo's cache.
    with torch._inductor.config.patch(freezing=True):
        return compiled(model, inputs, device, options={**mode, "freezing": True})


def as_onnx(model: torch.nn.Module, inputs: Inputs) -> onnx.ModelProto:
    return torch.onnx.export(model, kwargs=inputs, dynamo=True, verbose=False).model_proto


def onnx_runtime(model: torch.nn.Module, inputs: Inputs, device: str) -> Run:
    import onnxruntime as ort

    provider = f"{device.upper()}ExecutionProvider"
    if provider not in ort.get_available_providers():
        raise RuntimeError(f"this build has no {provider}")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads may spin within a call, but not on into another contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    exported = as_onnx(model, inputs)
    session = ort.InferenceSession(exported.SerializeToString(), options, [provider])

    # Tensors are bound where they lie, so that no copy or conversion is timed.
    binding = session.io_binding()
    outputs = [output.new_empty(output.shape) for output in tree_leaves(model(**inputs))]
    for bind, values, tensors in [
        (binding.bind_input, exported.graph.input, [inputs[v.name] for v in exported.graph.input]),
        (binding.bind_output, exported.graph.output, outputs),
    ]:
        for value, tensor in zip(values, tensors, strict=True):
            element_type = value.type.tensor_type.elem_type
            bind(value.name, device, 0, element_type, tensor.shape, tensor.data_ptr())

    def run() -> list[torch.Tensor]:
        session.run_with_iobinding(binding)
        return outputs

    return run


def openvino(model: torch.nn.Module, inputs: Inputs, device: str) -> Run:
    """In float32: left to itself, it takes bfloat16 on a CPU that has that."""
    if device != "cpu":
        raise RuntimeError("it is timed only on a CPU")
    import openvino as ov

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    core, exported = ov.Core(), as_onnx(model, inputs)
    compiled = core.compile_model(core.read_model(exported.SerializeToString()), "CPU", settings)
    request = compiled.create_infer_request()
    arrays = {value.name: inputs[value.name].numpy() for value in exported.graph.input}

    def run() -> list[torch.Tensor]:
        results = request.infer(arrays, share_inputs=True, share_outputs=True)
        return [*map(torch.from_numpy, results.to_tuple())]

    return run


OURS: dict[str, Contender] = {"compile": with_backend, "session": in_session}
VARIANTS: dict[str, Contender] = {
    "bf16": partial(in_session, precision="bf16"),
    "tuned": partial(in_session, tune=True),
    "winograd": partial(in_session, winograd=True),
    "symbolic": with_symbols,
}
"""Other Sessions, to set beside the default one."""
PEERS: dict[str, Contender] = {
    "eager": eager,
    "inductor": compiled,
    "frozen": frozen_inductor,
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
}
