"""Times a generator's tokens on a GPU, in bfloat16 and quantised, for a Llama of 1.2 billion.

Weights are random. A generator's logits are checked against eager's on the weights that it holds.
"""

import argparse
import copy
import sys
from functools import partial
from pathlib import Path

import torch
import transformers

import transroad
from benchmarks import machine
from benchmarks.accuracy import max_error, tolerance
from benchmarks.sharing import SharedMachine
from benchmarks.timing import median_ms

LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
PROMPT, TOKENS = 64, 128


def is_right(model: torch.nn.Module, session: transroad.Session, lm, prompt: torch.Tensor) -> bool:
    found = lm.generate(prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    twin = copy.deepcopy(model)
    twin.load_state_dict(session.state_dict())
    expected = twin(found.sequences[:, :-1]).logits[:, prompt.shape[1] - 1 :]
    logits = torch.stack(found.logits, 1).to(expected.dtype)
    return max_error(logits, expected) <= tolerance(expected)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_decoding", description=__doc__)
    parser.add_argument("precisions", nargs="*", default=["int8", "int4"], metavar="PRECISION")
    parser.add_argument("--lock", type=Path, metavar="FILE", help="as for `python -m benchmarks`")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU")
    print(machine.describe("cuda"))
    shared = SharedMachine(arguments.lock)
    shared.start_building()
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_1B))
        prompt = torch.randint(1000, model.config.vocab_size, (1, PROMPT))
    model, runs, wrong = model.bfloat16().eval(), {}, []
    for name in ("bf16", *arguments.precisions):
        options = {} if name == "bf16" else {"precision": name, "keep_master": False}
        session = transroad.Session("cuda", **options)
        lm = session.add_generator(model)
        wrong += [name] * (not is_right(model, session, lm, prompt))
        for count in (1, 1 + TOKENS):
            runs[name, count] = partial(
                lm.generate, prompt, max_new_tokens=count, eos_token_id=None
            )
            assert runs[name, count]().shape[1] == PROMPT + count
    shared.start_timing()
    times = median_ms(runs, 5, "cuda")
    each = {name: (times[name, 1 + TOKENS] - times[name, 1]) / TOKENS for name, _ in times}
    for name, ms in each.items():
        first = f"the first after {times[name, 1]:.2f} ms"
        print(f"{name}: {ms:.3f} ms a token, {each['bf16'] / ms:.2f}x bf16, {first}")
    if wrong:
        sys.exit(f"Wrong results: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
