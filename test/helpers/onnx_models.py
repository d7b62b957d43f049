"""Small ONNX models from their text, and ONNX Runtime to compare with."""

import re

import numpy as np
import onnx
import onnx.parser
import pytest


def parse_model(text, opset=20):
    """An output may go without a type."""
    text = re.sub(
        r"=> \(([\w, ]+)\)",
        lambda m: f"=> ({re.sub(r'(?<![a-z0-9])(?=[a-z])', 'float ', m[1])})",
        text,
        count=1,
    )
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}'
    )
    for output in model.graph.output:
        output.ClearField("type")
    return model


def runtime(model):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda **inputs: session.run(None, {x: np.asarray(y) for x, y in inputs.items()})


def assert_agree(graph, peer, tolerance=1e-5, **inputs):
    for ours, theirs in zip(graph(**inputs), peer(**inputs), strict=True):
        np.testing.assert_allclose(ours.cpu(), theirs, atol=tolerance, rtol=tolerance, strict=True)
