"""Models from ONNX files: their error against ONNX Runtime, and their speed by each route."""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub
import onnxruntime
import torch

import transroad
from benchmarks.accuracy import max_error
from benchmarks.models import GPT2, MINILM, RESNET
from benchmarks.timing import median_ms
from benchmarks.workloads import Inputs, images, tokens


def typed_tokens(batch: int, length: int) -> Inputs:
    inputs = tokens(batch, length, padded_from=100)
    return inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}


def exported(model: torch.nn.Module, inputs: Inputs, path: Path) -> Path:
    model.config.use_cache = False
    named = (0, 1) if "input_ids" in inputs else (0,)
    axes = {name: dict.fromkeys(named, torch.export.Dim.AUTO) for name in inputs}
    torch.onnx.export(model, (), path, kwargs=inputs, dynamic_shapes=axes, verbose=False)
    return path


def compare(name: str, path: Path, model: torch.nn.Module, inputs: Inputs, rounds: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    peer = onnxruntime.InferenceSession(path, options)
    runs: dict[str, Callable[[], object]] = {
        "from ONNX": partial(transroad.Session(strict=True).add_graph(path), **inputs),
        "from PyTorch": partial(transroad.Session().add_graph(model), **inputs),
        "ONNX Runtime": partial(peer.run, None, {x: y.numpy() for x, y in inputs.items()}),
    }
    ours, _, theirs = (run() for run in runs.values())
    error = max_error([*ours], [*map(torch.from_numpy, theirs)])
    scale = max(x.abs().max().item() for x in ours)
    times = ", ".join(f"{x} {ms:.2f} ms" for x, ms in median_ms(runs, rounds, "cpu").items())
    print(f"{name}: error {error:.1e} in outputs up to {scale:.3g}; {times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onnx_models", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    path = Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    model = MINILM.load()
    model.pooler = None  # as in the ONNX file
    for shape in ((1, 16), (8, 128)):
        compare(f"MiniLM {shape}", path, model, typed_tokens(*shape), rounds)
    for name, source, example, inputs in (
        ("ResNet-50", RESNET, images(2), images(1)),
        ("distilgpt2", GPT2, tokens(2, 9), tokens(1, 64)),
    ):
        with TemporaryDirectory() as folder:
            path = exported(model := source.load(), example, Path(folder, "model.onnx"))
            compare(name, path, model, inputs, rounds)


if __name__ == "__main__":
    main()
