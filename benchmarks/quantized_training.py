"""Whether a model learns a generated task as well when it is quantized as in float32."""

import argparse
from collections.abc import Callable

import peft
import torch
import transformers
from torch import Tensor, nn

import transroad
from benchmarks.models import MINILM, SMOLLM

BATCH, UNSEEN = 16, 512
FIRST_WORD, WORDS, LENGTH = 2000, 16, 8
"""The tasks use this run of the vocabulary."""


def words(rows: int) -> Tensor:
    return FIRST_WORD + torch.randint(WORDS, (rows, LENGTH))


def has_marker(rows: int) -> tuple[Tensor, Tensor]:
    """A sequence's class is which of two words are in it."""
    ids = words(rows)
    return ids, (ids == FIRST_WORD).any(1) + 2 * (ids == FIRST_WORD + 1).any(1)


def cipher(rows: int) -> tuple[Tensor, Tensor]:
    """Each word is to be answered with the one that stands for it."""
    ids = words(rows)
    return ids, FIRST_WORD + (5 * ids + 3) % WORDS


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.BertForSequenceClassification.from_pretrained(
            MINILM.name, num_labels=4
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids).logits


class Adapted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["v_proj", "down_proj"])
        self.model = peft.get_peft_model(SMOLLM.load(), config)

    def forward(self, ids: Tensor) -> Tensor:
        # The first position is a sink for attention, whose huge activations drown any adapter's.
        ids = nn.functional.pad(ids, (1, 0), value=self.model.config.bos_token_id)
        return self.model(ids, use_cache=False).logits[:, 1:]


def loss_fn(model: nn.Module, ids: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(ids).flatten(0, -2), labels.flatten())


def train(
    make: Callable[[], nn.Module],
    task: Callable[[int], tuple[Tensor, Tensor]],
    rate: float,
    steps: int,
    **options: object,
) -> str:
    torch.manual_seed(0)
    model, unseen, batches = make(), task(UNSEEN), [task(BATCH) for _ in range(steps)]
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    with transroad.Session(**options) as session:
        step = session.add_train_step(model.train(), loss_fn, optimizer, max_grad_norm=1.0)
        evaluate = session.add_graph(model.eval())

        def scores() -> str:
            logits = torch.cat([evaluate(ids) for ids in unseen[0].split(4 * BATCH)])
            loss = nn.functional.cross_entropy(logits.flatten(0, -2), unseen[1].flatten())
            accuracy = (logits.argmax(-1) == unseen[1]).float().mean()
            return f"loss {loss:.3f}, accuracy {accuracy:.3f}"

        before = scores()
        for batch in batches:
            step(*batch)
            schedule.step()
        return f"from {before} to {scores()}"


RUNS = {
    "minilm": ((Classifier, has_marker, 1e-4, 150), {"precision": "int8"}),
    "smollm": ((Adapted, cipher, 1e-3, 60), {"precision": "int4", "keep_master": False}),
}


def main() -> None:
    name = "python -m benchmarks.quantized_training"
    parser = argparse.ArgumentParser(prog=name, description=__doc__)
    parser.add_argument("model", choices=RUNS)
    arguments, quantized = RUNS[parser.parse_args().model]
    for options in (quantized, {}):
        print(f"{options.get('precision', 'float32')}: {train(*arguments, **options)}", flush=True)


if __name__ == "__main__":
    main()
