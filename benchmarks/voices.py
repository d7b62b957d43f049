"""Piper's and Kokoro's ONNX files beside ONNX Runtime: errors, builds and speed. And a TopK."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import transroad
from benchmarks import machine
from benchmarks.timing import show_times

Inputs = dict[str, np.ndarray]

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"
PHASES = "/decoder/decoder/generator/Where_1_output_0"
TOP_K = """<ir_version: 10, opset_import: ["": 18]>
top (float[1, 150000] x) => (float[1, 50] values, int64[1, 50] places) <int64[1] k = {50}> {
    values, places = TopK(x, k)
}"""


def piper_inputs(length: int) -> Inputs:
    ids = np.random.default_rng(length).integers(3, 130, (1, length))
    without_noise = np.array([0, 1, 0], np.float32)
    return {"input": ids, "input_lengths": np.array([length]), "scales": without_noise}


def kokoro_inputs(length: int, voice: Path | None) -> Inputs:
    random = np.random.default_rng(length)
    ids, style = np.pad(random.integers(43, 130, length), 1), random.normal(0, 0.02, 256)
    if voice:  # it has a style for each length
        style = np.fromfile(voice, np.float32).reshape(-1, 256)[length]
    return {"input_ids": ids[None], "style": np.float32([style]), "speed": np.float32([1])}


def peer_of(model: onnx.ModelProto) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def difference(ours: torch.Tensor, theirs: np.ndarray) -> str:
    assert ours.shape == theirs.shape, f"{ours.shape} against {theirs.shape}"
    error = np.abs(ours.numpy() - theirs).max()
    correlation = np.corrcoef(ours.flatten(), theirs.ravel())[0, 1]
    return f"peak {np.abs(theirs).max():.2g}, error {error:.1e}, correlation {correlation:.4f}"


def compare(name: str, model: onnx.ModelProto, calls: dict[int, Inputs], rounds: int) -> None:
    graph, peer = transroad.Session(strict=True).add_graph(model), peer_of(model)
    for length, inputs in calls.items():
        runs = {
            "transroad": partial(graph, **inputs),
            "ONNX Runtime": partial(peer.run, None, inputs),
        }
        title = f"{name} of {length}, {difference(*(run()[0] for run in runs.values()))}"
        show_times(title, runs, rounds, {"transroad": "ONNX Runtime"})
    print(f"{name}: {graph.explain().builds} builds")


def compare_given_phases(model: onnx.ModelProto, calls: dict[int, Inputs]) -> None:
    """Kokoro takes the phases of STFT bins that are rounding noise, where no two engines agree."""
    phases = onnx.helper.make_tensor_value_info(PHASES, onnx.TensorProto.FLOAT, [1, 11, "frames"])
    model.graph.output.append(phases)
    peer = peer_of(model)
    model.graph.output.pop()
    phases.name = "phases"
    model.graph.input.append(phases)
    for node in model.graph.node:
        node.input[:] = ["phases" if name == PHASES else name for name in node.input]
    graph = transroad.Session(strict=True).add_graph(model)
    for length, inputs in calls.items():
        waveform, theirs = peer.run(None, inputs)
        found = difference(graph(**inputs, phases=theirs)[0], waveform)
        print(f"Kokoro of {length}, given ONNX Runtime's phases: {found}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.voices", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--voice", type=Path, help="one of Kokoro's, such as af_heart.bin")
    arguments = parser.parse_args()
    rounds = arguments.rounds
    print(machine.describe("cpu"))
    scores = np.random.default_rng(0).normal(size=(1, 150_000)).astype(np.float32)
    compare("TopK", onnx.parser.parse_model(TOP_K), {150_000: {"x": scores}}, rounds)
    calls = {length: piper_inputs(length) for length in (40, 17, 90, 200)}
    compare("Piper", onnx.load(hf_hub_download(*PIPER)), calls, rounds)
    calls = {length: kokoro_inputs(length, arguments.voice) for length in (25, 12, 50)}
    compare("Kokoro", kokoro := onnx.load(hf_hub_download(*KOKORO)), calls, rounds)
    compare_given_phases(kokoro, calls)


if __name__ == "__main__":
    main()
