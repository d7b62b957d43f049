"""Small ONNX models from their text, and ONNX Runtime to compare with."""

import re

import numpy as np
import onnx
import onnx.parser
import pytest


def parse_model(text, opset=20, **initializers):
    """An output may go without a type. `initializers` are arrays."""
    text = re.sub(
        r"=> \(([\w, ]+)\)",
        lambda m: f"=> ({re.sub(r'(?<![a-z0-9])(?=[a-z])', 'float ', m[1])})",
        text,
        count=1,
    )
    others = '"own": 1, "com.microsoft": 1' if "com.microsoft" in text else '"own": 1'
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, {others}]> {text}'
    )
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    for output in model.graph.output:
        output.ClearField("type")
    return model


def runtime(model, optimize=True):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda **inputs: session.run(None, {x: np.asarray(y) for x, y in inputs.items()})


def assert_agree(graph, peer, tolerance=1e-5, **inputs):
    for ours, theirs in zip(graph(**inputs), peer(**inputs), strict=True):
        np.testing.assert_allclose(ours.cpu(), theirs, atol=tolerance, rtol=tolerance, strict=True)
