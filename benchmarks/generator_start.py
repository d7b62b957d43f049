"""The time to a first answer, each in a new process."""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

import torch

import transroad
from benchmarks import machine
from benchmarks.models import MINILM, SMOLLM
from benchmarks.onnx_models import typed_tokens

START = "import sys, torch, transroad; ids = torch.arange(3, 19)[None]\n"
FROM_A_MODULE = f"""{START}
import time, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{SMOLLM.name}", dtype=torch.float32)
start = time.perf_counter()
lm = transroad.Session().add_generator(model)
for tokens in (1, 2):
    lm.generate(ids, max_new_tokens=tokens)
    print(f"token {{tokens}} after {{time.perf_counter() - start:.1f}} s")
"""
FROM_FILES = {
    "MiniLM": f"""{START}graph = transroad.load(sys.argv[1] + "/minilm").graphs["graph0"]
graph(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)""",
    "SmolLM2": f"""{START}
transroad.load(sys.argv[1] + "/smollm").graphs["graph0"].generate(ids, max_new_tokens=1)""",
}


def run(script: str, folder: str) -> tuple[float, str]:
    start, environment = time.perf_counter(), os.environ | {"TRANSROAD_CACHE_DIR": folder}
    command = [sys.executable, "-c", script, folder]
    done = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    return time.perf_counter() - start, ", ".join(done.stdout.splitlines())


@torch.no_grad()
def save_both(folder: str) -> None:
    with transroad.Session() as session:
        graph = session.add_graph(MINILM.load())
        graph(**typed_tokens(2, 16)), graph(**typed_tokens(3, 20))
        session.save(f"{folder}/minilm")
    with transroad.Session() as session:
        session.add_generator(SMOLLM.load())
        session.save(f"{folder}/smollm")


def main() -> None:
    argparse.ArgumentParser(
        "python -m benchmarks.generator_start", description=__doc__
    ).parse_args()
    logging.disable(logging.WARNING)
    print(machine.describe("cpu"))
    with TemporaryDirectory() as folder:
        for cache in ("cold", "warm"):
            print(f"SmolLM2 from a module, {cache}: {run(FROM_A_MODULE, folder)[1]}", flush=True)
        save_both(folder)
        for name, script in FROM_FILES.items():
            run(script, folder)
            times = [(run(script, folder)[0], run("import torch", folder)[0]) for _ in range(3)]
            ours, bare = map(statistics.median, zip(*times, strict=True))
            print(f"{name} from a file, warm: {ours:.2f} s, {ours / bare:.2f}x `import torch`")


if __name__ == "__main__":
    main()
