"""Whether generators of pretrained models give transformers' greedy tokens."""

import argparse
import logging
import sys

import torch
import transformers

import transroad
from benchmarks.models import GPT2, SMOLLM

MODELS = {
    "smollm": (transformers.AutoModelForCausalLM, SMOLLM.name),
    "gpt2": (transformers.AutoModelForCausalLM, GPT2.name),
    "t5": (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
    "whisper": (transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny"),
}
TEXTS = [
    "translate English to German: The road goes on, past the river and the hill.",
    "A compiler is",
    "summarize: It rained all day, so we stayed in and read.",
]


def inputs_for(name: str, rows: int, has_encoder: bool) -> transformers.BatchEncoding:
    if "whisper" in name:
        seconds = torch.arange(48000) / 16000
        chirps = [(900 * n * seconds**2).sin() * (9 * seconds).sin() for n in range(1, rows + 1)]
        features = transformers.AutoFeatureExtractor.from_pretrained(name)
        return features([x.numpy() for x in chirps], sampling_rate=16000, return_tensors="pt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = "right" if has_encoder else "left"
    return tokenizer(TEXTS[:rows], padding=True, padding_side=side, return_tensors="pt")


def agrees(kind: type, name: str) -> bool:
    model, verdicts = kind.from_pretrained(name, dtype=torch.float32), []
    lm = transroad.Session(strict=True).add_generator(model)
    for rows in (1, 3):
        inputs = inputs_for(name, rows, model.config.is_encoder_decoder)
        ours, theirs = (
            x.generate(**inputs, min_new_tokens=16, max_new_tokens=32) for x in (lm, model)
        )
        verdicts.append(torch.equal(ours, theirs))
        print(f"{name}, {list(theirs.shape)} tokens: {'equal' if verdicts[-1] else 'DIFFER'}")
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.generator_tokens", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    logging.disable(logging.WARNING)
    verdicts = [agrees(*MODELS[name]) for name in parser.parse_args().models]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
