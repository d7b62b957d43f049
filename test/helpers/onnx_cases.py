"""The `onnx` package's node tests, and a run over all of them: `make onnx-tests`."""

import argparse
import sys
import traceback
import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import transroad

DRAWN = "test_bernoulli"
"""These expect NumPy's own random numbers, so only their results' forms can be judged."""
NOISY = "test_dft_inverse", "test_dft_inverse_opset19"
"""These expect a float32 FFT's error where 0 is exact, so they are judged by one in float64."""


@cache
def cases():
    """Those on dense tensors, by name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")

    def is_dense(graph):
        return all(x.type.HasField("tensor_type") for x in (*graph.input, *graph.output))

    return {x.name: x for x in found if is_dense(x.model.graph)}


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check(case, device="cpu", **options):
    """Raises a `transroad.Error` if the case is refused."""
    prepared = transroad.onnx.prepare(case.model, device, strict=True, **options)
    with prepared.session:
        for inputs, expected in case.data_sets:
            results = prepared.run([*map(_array, inputs)])
            for ours, theirs in zip(results, map(_array, expected), strict=True):
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                if case.name.startswith(DRAWN):
                    continue
                if case.name in NOISY:
                    exact = np.fft.ifft(np.float64(inputs[0]) @ [1, 1j], axis=1)
                    theirs = np.stack([exact.real, exact.imag], -1)
                rtol = case.rtol
                if ours.dtype.name == "bfloat16":  # as ONNX's own runner has it
                    ours, theirs, rtol = np.float32(ours), np.float32(theirs), max(rtol, 2**-6)
                np.testing.assert_allclose(ours, theirs, rtol, case.atol)


def outcome(case, **options):
    try:
        check(case, **options)
    except transroad.Error as error:
        return "refused", " ".join(error.message.split())
    except AssertionError as error:
        return "wrong", " ".join(str(error).split())[:300]
    except Exception:
        return "crashed", traceback.format_exc(limit=-3)
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the tests whose names have one of these")
    parser.add_argument("--engine", default="native")
    arguments, counts = parser.parse_args(), Counter()
    for name, case in cases().items():
        if any(word in name for word in arguments.words or [""]):
            verdict, why = outcome(case, engine=arguments.engine)
            counts[verdict] += 1
            if why:
                print(verdict, name, why, flush=True)
    print(dict(counts))
    return bool(counts["wrong"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main())
