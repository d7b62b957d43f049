"""Models of one of ONNX Runtime's own operators."""

import numpy as np
import onnx
from onnx import helper

import transroad
from helpers.onnx_models import assert_agree, runtime


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def one_node(operator, inputs, outputs="y", domain="com.microsoft", **attributes):
    """The model and its feed. None leaves out an input, and `_` an output."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feed = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    results = [x.strip("_") for x in outputs.split()]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
    )
    opsets = [helper.make_opsetid(*x) for x in {"": 14, domain: 1 if domain else 14}.items()]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feed


def results_of(*node, engine="reference", **attributes):
    model, feed = one_node(*node, **attributes)
    with transroad.Session("cpu", engine=engine, strict=True) as session:
        return [x.numpy() for x in session.add_graph(model)(**feed)]


def assert_as_runtime(*node, engine="reference", tolerance=2e-5, **attributes):
    model, feed = one_node(*node, **attributes)
    peer = runtime(model, optimize=False)
    with transroad.Session("cpu", engine=engine, strict=True) as session:
        assert_agree(session.add_graph(model), peer, tolerance, **feed)
