"""Quantized Sessions: their quality, memory and speed, beside llama.cpp and ONNX Runtime."""

import argparse
import logging
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import transroad
from benchmarks import machine
from benchmarks.models import MINILM, RESNET, SMOLLM
from benchmarks.onnx_models import typed_tokens
from benchmarks.quantized_onnx import MINILM_FILES, RESNET_FILES, in_onnx_runtime
from benchmarks.timing import call_ms, show_times
from benchmarks.workloads import Inputs, images

PROSE = " ".join(Path(__file__).with_name("prose.txt").read_text().split())
PROMPT, CACHE_LENGTH = 128, 512
PAST, NEW_TOKENS = 48, 32
PEERS = {"int8": "Q8_0", "int4": "Q4_0", "fp8": None}


def divergence(logits: torch.Tensor, exact: torch.Tensor) -> float:
    """Kullback and Leibler's, as a mean over the tokens."""
    ours, theirs = logits.log_softmax(-1), exact.log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).mean().item()


def language_model(precisions: list[str], rounds: int, folder: Path) -> None:
    model = SMOLLM.load()
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM.name)(
        PROSE, return_tensors="pt"
    ).input_ids
    exact, nbytes = model(ids).logits[0], sum(x.nbytes for x in model.parameters())
    # Each call has another prompt than the last, or its keys and values would be in the cache.
    texts, rows = cycle([ids[:, :PROMPT], ids[:, 1 : PROMPT + 1]]), ids[0, : 8 * PAST].view(8, PAST)
    prompts, decodes, batches = {}, {}, {}
    print(f"SmolLM2 on {ids.numel()} tokens")
    for precision in precisions:
        session = transroad.Session(precision=precision, keep_master=False)
        logits = session.add_graph(model)(ids, use_cache=False).logits[0]
        share = session.variable_bytes / nbytes
        print(f"  {precision}: KL {divergence(logits, exact):.4f}, {share:.3f} of the bytes")
        generate = partial(session.add_generator(model, share=True).generate, eos_token_id=None)
        prompts[precision] = lambda generate=generate: generate(next(texts), max_new_tokens=1)
        decodes[precision] = partial(generate, rows[:1], max_new_tokens=NEW_TOKENS)
        batches[f"{precision} x 8"] = partial(generate, rows, max_new_tokens=NEW_TOKENS)
        answer = partial(generate, ids[:, :1], max_new_tokens=1)
        prompts[precision](), answer()
        load = partial(session.load_state_dict, model.state_dict())
        times = [call_ms(load, "cpu") + call_ms(answer, "cpu") for _ in range(3)]
        print(f"  {precision}: new weights answer in {sorted(times)[1]:.0f} ms", flush=True)
    if find_spec("llama_cpp"):
        from benchmarks.llama_cpp import LlamaCpp, write_float32

        write_float32(model, folder / "float32.gguf")
        for type in filter(None, map(PEERS.get, precisions)):
            peer = LlamaCpp(folder / "float32.gguf", type, CACHE_LENGTH)
            loss = divergence(peer(ids[0].tolist(), 0, all_logits=True), exact)
            print(f"  {type}: KL {loss:.4f}, {peer.nbytes / nbytes:.3f} of the bytes")
            prompts[type] = partial(peer, ids[0, :PROMPT].tolist(), 0)
            decodes[type] = partial(peer.greedy, rows[0].tolist(), NEW_TOKENS)
    show_times(f"A prompt of {PROMPT} tokens", prompts, rounds, PEERS)
    show_times(f"{NEW_TOKENS} tokens after {PAST}", decodes | batches, rounds, PEERS)


def beside_onnx_runtime(
    model: torch.nn.Module, inputs: Inputs, file: Path, precisions: list[str], rounds: int
) -> None:
    runs = {
        x: partial(transroad.Session(precision=x).add_graph(model), **inputs) for x in precisions
    }
    runs["ONNX Runtime"], exact = in_onnx_runtime(file, inputs), model(**inputs)[0]
    for name, run in runs.items():
        cosine = torch.cosine_similarity(torch.as_tensor(run()[0]), exact, -1).mean()
        print(f"{name}: mean cosine {cosine:.4f}")
    show_times("A call", runs, rounds, dict.fromkeys(precisions, "ONNX Runtime"))


def encoder(precisions: list[str], rounds: int, folder: Path) -> None:
    model, file = MINILM.load(), MINILM_FILES["minilm-int8"](folder)
    model.pooler = None  # as in the ONNX file
    beside_onnx_runtime(model, typed_tokens(8, 128), file, precisions, rounds)


def convolutions(precisions: list[str], rounds: int, folder: Path) -> None:
    file = RESNET_FILES["resnet-qdq"](folder)
    beside_onnx_runtime(RESNET.load(), images(1), file, precisions, rounds)


MODELS = {"smollm": language_model, "minilm": encoder, "resnet": convolutions}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--precisions", nargs="*", choices=PEERS, default=["int8", "int4"])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print(machine.describe("cpu"))
    with torch.no_grad(), TemporaryDirectory() as folder:
        MODELS[arguments.model](arguments.precisions, arguments.rounds, Path(folder))


if __name__ == "__main__":
    main()
