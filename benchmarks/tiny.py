"""Some of the workloads, small enough for Triton's interpreter."""

from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.models import MINILM, RESNET, SMOLLM, Model
from benchmarks.training import labelled_images, small_cnn
from benchmarks.workloads import Workload, after_a_prompt, images, next_token, tokens

WORDS = range(1, 50)
LAYER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def shrunk(model: Model, **config: Any) -> Model:
    return replace(model, name=None, config={**model.config, **config})


ENCODER = shrunk(MINILM, **LAYER, vocab_size=WORDS.stop)
DECODER = shrunk(SMOLLM, **LAYER, vocab_size=WORDS.stop, num_key_value_heads=1)
CLASSIFIER = shrunk(RESNET, embedding_size=8, hidden_sizes=[32], depths=[1], num_labels=10)

TINY = {
    "minilm-8": Workload(ENCODER, partial(tokens, length=7, padded_from=5, words=WORDS), 2, 2),
    "resnet-8": Workload(CLASSIFIER, partial(images, side=12), 2, 2),
    "smollm-decode": Workload(
        DECODER, partial(next_token, words=WORDS), 1, 1, partial(after_a_prompt, words=WORDS)
    ),
    "cnn-train": Workload(partial(small_cnn, [8], side=4), partial(labelled_images, side=4), 4, 4),
}
