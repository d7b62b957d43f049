"""The peak memory of a model that goes from shards to its first token, is saved and is loaded."""

import argparse
import logging
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

import transroad

# The sizes of Llama 3.2 1B, whose tied embedding is a fifth of it.
CONFIG = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
CONFIG |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
PROMPT = torch.arange(3, 19)[None]


def empty_model() -> transformers.PreTrainedModel:
    config = transformers.LlamaConfig(**CONFIG, tie_word_embeddings=True)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def write_shards(folder: Path) -> None:
    model = empty_model().to_empty(device="cpu")
    model.tie_weights()
    noise = (0.02 * torch.randn(1 << 11)).bfloat16()
    for weight in model.parameters():
        weight.data.view(-1, len(noise)).copy_(noise)
    model.save_pretrained(folder, max_shard_size="600MB")


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(stage: str, folder: Path) -> None:
    model = empty_model()
    weights, start = sum(x.nbytes for x in model.parameters()), resident("VmRSS")

    def show(what: str) -> None:
        print(f"{what}: {(resident('VmHWM') - start) / weights:.3f}x {weights / 1e9:.2f} GB")

    if stage == "shards":
        session = transroad.Session()
        session.add_generator(model, "lm", weights=folder)
    else:
        session = transroad.load(folder / "saved")
    session.graphs["lm"].generate(PROMPT, max_new_tokens=1)
    show(f"From {stage} to the first token")
    if stage == "shards":
        session.save(folder / "saved")
        show("And saved")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generator_memory", description=__doc__)
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    logging.disable(logging.WARNING)
    if stage := parser.parse_args().stage:
        return measure(stage[0], Path(stage[1]))
    with TemporaryDirectory() as folder:
        write_shards(Path(folder))
        for name in ("shards", "file"):
            subprocess.run(
                [sys.executable, "-m", __spec__.name, "--stage", name, folder], check=True
            )


if __name__ == "__main__":
    main()
