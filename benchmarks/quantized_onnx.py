"""Files from ONNX Runtime's quantizer: their answers and speed, here and in ONNX Runtime."""

import argparse
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub
import onnxruntime
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import transroad
from benchmarks import machine
from benchmarks.models import RESNET
from benchmarks.onnx_models import exported, typed_tokens
from benchmarks.timing import show_times
from benchmarks.workloads import Inputs, images

MOST_LOSS = 1.5
"""How much further from the float model than ONNX Runtime's an answer may be.

The two cannot agree closely: a last bit decides a code now and then, and later layers spread that.
"""

Maker = Callable[[Path], Path]
"""Gives a file, which it may keep in the folder."""


def published(name: str, folder: Path) -> Path:
    return Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def cached(path: Path, write: Callable[[Path], object]) -> Path:
    """The model is moved into place after its external data, so it is never found unfinished."""
    if not path.exists():
        with TemporaryDirectory(dir=path.parent) as folder:
            write(Path(folder, path.name))
            for file in sorted(Path(folder).iterdir(), key=lambda x: x.name == path.name):
                file.replace(path.with_name(file.name))
    return path


def dynamic_minilm(weights: QuantType, folder: Path) -> Path:
    write = partial(
        quantization.quantize_dynamic,
        published("model", folder),
        per_channel=True,
        weight_type=weights,
    )
    return cached(folder / f"minilm-{weights}.onnx", write)


def four_bit_minilm(accuracy_level: int, folder: Path) -> Path:
    def write(path: Path) -> None:
        floats = str(published("model", folder))
        quantizer = MatMulNBitsQuantizer(floats, block_size=32, accuracy_level=accuracy_level)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))

    return cached(folder / f"minilm-q4-level{accuracy_level}.onnx", write)


def float_resnet(folder: Path) -> Path:
    return cached(folder / "resnet.onnx", lambda path: exported(RESNET.load(), images(2), path))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._left = [{"pixel_values": images(1)["pixel_values"].numpy()} for _ in range(4)]

    def get_next(self) -> dict[str, object] | None:
        return self._left.pop() if self._left else None


def static_resnet(format: QuantFormat, activations: QuantType, folder: Path) -> Path:
    write = partial(
        quantization.quantize_static,
        float_resnet(folder),
        calibration_data_reader=Calibration(),
        quant_format=format,
        per_channel=True,
        activation_type=activations,
    )
    return cached(folder / f"resnet-{format}-{activations}.onnx", write)


MINILM_FILES: Mapping[str, Maker] = {
    "minilm-int8": partial(dynamic_minilm, QuantType.QInt8),
    "minilm-uint8": partial(dynamic_minilm, QuantType.QUInt8),
    "minilm-published": partial(published, "model_quantized"),
    "minilm-q4": partial(four_bit_minilm, 0),
    "minilm-q4-level4": partial(four_bit_minilm, 4),
}
RESNET_FILES: Mapping[str, Maker] = {
    # On x86, ONNX Runtime is fastest with unsigned activations. Its default is signed ones.
    "resnet-qdq": partial(static_resnet, QuantFormat.QDQ, QuantType.QUInt8),
    "resnet-qdq-signed": partial(static_resnet, QuantFormat.QDQ, QuantType.QInt8),
    "resnet-qoperator": partial(static_resnet, QuantFormat.QOperator, QuantType.QUInt8),
}


def in_onnx_runtime(path: Path, inputs: Inputs) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return partial(onnxruntime.InferenceSession(path, options).run, None, arrays)


def distance(run: Callable[[], object], other: Callable[[], object]) -> float:
    """Between their first outputs, relative to the second's length."""
    x, y = (torch.as_tensor(f()[0]) for f in (run, other))
    return ((x - y).norm() / y.norm()).item()


def compare(name: str, path: Path, floats: Path, inputs: Inputs, rounds: int) -> bool:
    """Whether the answer is right."""
    ours = partial(transroad.Session(strict=True).add_graph(path), **inputs)
    theirs, exact = in_onnx_runtime(path, inputs), in_onnx_runtime(floats, inputs)
    our_loss, their_loss = distance(ours, exact), distance(theirs, exact)
    print(
        f"{name}: {distance(ours, theirs):.1e} from ONNX Runtime's answer. "
        f"From the float model's: {our_loss:.1e} here, {their_loss:.1e} there"
    )
    runs = {"transroad": ours, "ONNX Runtime": theirs}
    show_times(name, runs, rounds, {"transroad": "ONNX Runtime"})
    return our_loss <= MOST_LOSS * their_loss


def main() -> None:
    makers = {**MINILM_FILES, **RESNET_FILES}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.quantized_onnx", description=__doc__
    )
    parser.add_argument("--files", nargs="+", choices=makers, default=makers)
    parser.add_argument("--folder", type=Path, default=Path("build/quantized_onnx"))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    (folder := arguments.folder).mkdir(parents=True, exist_ok=True)
    print(machine.describe("cpu"))
    wrong = []
    for name in arguments.files:
        if name in MINILM_FILES:
            floats, inputs = published("model", folder), typed_tokens(8, 128)
        else:
            floats, inputs = float_resnet(folder), images(1)
        if not compare(name, makers[name](folder), floats, inputs, arguments.rounds):
            wrong.append(name)
    if wrong:
        raise SystemExit(f"Too far from the float model: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
