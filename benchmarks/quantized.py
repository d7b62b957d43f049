"""Quantized Sessions: their quality, memory and speed, beside llama.cpp and ONNX Runtime."""

import argparse
import copy
import logging
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub
import onnxruntime
import torch
import transformers
from onnxruntime import quantization

import transroad
from benchmarks import machine
from benchmarks.decoder import Decoder
from benchmarks.models import MINILM, RESNET, SMOLLM
from benchmarks.onnx_models import exported, typed_tokens
from benchmarks.timing import call_ms, median_ms
from benchmarks.workloads import POSITION, Inputs, images

PROSE = " ".join(Path(__file__).with_name("prose.txt").read_text().split())
PROMPT, CACHE_LENGTH = 128, 512
PEERS = {"int8": "Q8_0", "int4": "Q4_0", "fp8": None}

Runs = Mapping[str, Callable[[], object]]


def divergence(logits: torch.Tensor, exact: torch.Tensor) -> float:
    """Kullback and Leibler's, as a mean over the tokens."""
    ours, theirs = logits.log_softmax(-1), exact.log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def show_times(title: str, runs: Runs, rounds: int, pairs: Mapping[str, str | None]) -> None:
    """`pairs` gives the peer of some of the runs."""
    times = median_ms(runs, rounds, "cpu")
    print(f"{title}: {', '.join(f'{name} {ms:.2f} ms' for name, ms in times.items())}")
    for ours, peer in pairs.items():
        if ours in times and peer in times:
            print(f"  {ours}: {times[peer] / times[ours]:.2f}x {peer}", flush=True)


def language_model(precisions: list[str], rounds: int, folder: Path) -> None:
    model = SMOLLM.load()
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM.name)(
        PROSE, return_tensors="pt"
    ).input_ids
    exact, nbytes = model(ids).logits[0], sum(x.nbytes for x in model.parameters())
    prompt, token, start = ids[:, :PROMPT], ids[:, POSITION : POSITION + 1], torch.tensor(0)
    prompts, decodes = {}, {}
    print(f"SmolLM2 on {ids.numel()} tokens")
    for precision in precisions:
        session = transroad.Session(precision=precision, keep_master=False)
        logits = session.add_graph(model, prefix="model.")(ids, use_cache=False).logits[0]
        share = session.variable_bytes / nbytes
        print(f"  {precision}: KL {divergence(logits, exact):.4f}, {share:.3f} of the bytes")
        # Two graphs, so that neither has symbolic sizes.
        decoder = Decoder(model, 2 * PROMPT).eval()
        prompts[precision] = partial(session.add_graph(decoder), prompt, start)
        decodes[precision] = partial(session.add_graph(decoder), token, start + POSITION)
        prompts[precision](), decodes[precision]()
        load = partial(session.load_state_dict, decoder.state_dict())
        times = [call_ms(load, "cpu") + call_ms(decodes[precision], "cpu") for _ in range(3)]
        print(f"  {precision}: new weights answer in {sorted(times)[1]:.0f} ms", flush=True)
    if find_spec("llama_cpp"):
        from benchmarks.llama_cpp import LlamaCpp, write_float32

        write_float32(model, folder / "float32.gguf")
        for type in filter(None, map(PEERS.get, precisions)):
            peer = LlamaCpp(folder / "float32.gguf", type, CACHE_LENGTH)
            loss = divergence(peer(ids[0].tolist(), 0, all_logits=True), exact)
            print(f"  {type}: KL {loss:.4f}, {peer.nbytes / nbytes:.3f} of the bytes")
            prompts[type] = partial(peer, prompt[0].tolist(), 0)
            decodes[type] = partial(peer, token[0].tolist(), POSITION)
    show_times(f"A prompt of {PROMPT} tokens", prompts, rounds, PEERS)
    show_times("Decoding", decodes, rounds, PEERS)


def in_onnx_runtime(path: Path, inputs: Inputs) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return partial(onnxruntime.InferenceSession(path, options).run, None, arrays)


def show_cosines(runs: Runs, exact: torch.Tensor) -> None:
    for name, run in runs.items():
        cosine = torch.cosine_similarity(torch.as_tensor(run()[0]), exact, -1).mean()
        print(f"  {name}: mean cosine {cosine:.4f}")


def encoder(precisions: list[str], rounds: int, folder: Path) -> None:
    model, inputs, path = MINILM.load(), typed_tokens(8, 128), folder / "minilm.onnx"
    model.pooler = None  # as in the ONNX file
    floats = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    quantization.quantize_dynamic(floats, path, per_channel=True)
    runs = {
        x: partial(transroad.Session(precision=x).add_graph(model), **inputs) for x in precisions
    }
    runs["its file"] = partial(transroad.Session().add_graph(path), **inputs)
    runs["ONNX Runtime"] = in_onnx_runtime(path, inputs)
    print("MiniLM on 8 x 128 tokens")
    show_cosines(runs, model(**inputs)[0])
    show_times("MiniLM", runs, rounds, dict.fromkeys([*precisions, "its file"], "ONNX Runtime"))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._left = [{"pixel_values": images(1)["pixel_values"].numpy()} for _ in range(4)]

    def get_next(self) -> dict[str, object] | None:
        return self._left.pop() if self._left else None


def convolutions(precisions: list[str], rounds: int, folder: Path) -> None:
    model, inputs = RESNET.load(), images(1)
    floats, path = (
        exported(copy.deepcopy(model), images(2), folder / "floats.onnx"),
        folder / "q.onnx",
    )
    types = {"activation_type": quantization.QuantType.QUInt8}  # ONNX Runtime's fastest on x86
    quantization.quantize_static(floats, path, Calibration(), per_channel=True, **types)
    runs = {
        x: partial(transroad.Session(precision=x).add_graph(model), **inputs) for x in precisions
    }
    runs["its file"] = partial(transroad.Session().add_graph(path), **inputs)
    runs["ONNX Runtime"] = in_onnx_runtime(path, inputs)
    print("ResNet-50 on one image")
    show_cosines(runs, model(**inputs)[0])
    show_times("ResNet-50", runs, rounds, dict.fromkeys([*precisions, "its file"], "ONNX Runtime"))


MODELS = {"smollm": language_model, "minilm": encoder, "resnet": convolutions}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--precisions", nargs="*", choices=PEERS, default=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    print(machine.describe("cpu"))
    with torch.no_grad(), TemporaryDirectory() as folder:
        MODELS[arguments.model](arguments.precisions, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
