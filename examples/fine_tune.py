"""Fine-tunes MiniLM with a new head, and evaluates it between steps on the same packed weights."""

import argparse
import itertools

import torch
import transformers
from torch import nn

import transroad

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOPICS = [
    "bread cheese soup rice apple pasta cake fish butter salad onion honey",
    "piano guitar drum violin song choir melody flute opera jazz rhythm trumpet",
    "train airport ticket hotel luggage ferry passport map taxi cruise visa beach",
]
FRAMES = ["we talked about the {} today", "nobody mentioned that {}", "is this your {} then?"]


def examples(words: slice) -> tuple[torch.Tensor, ...]:
    """Sentences about some of each topic's words: their ids, their masks and their topics."""
    topics = enumerate(topic.split()[words] for topic in TOPICS)
    rows = [(f.format(w), n) for n, own in topics for w, f in itertools.product(own, FRAMES)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    text = tokenizer([sentence for sentence, _ in rows], padding=True, return_tensors="pt")
    return text.input_ids, text.attention_mask, torch.tensor([topic for _, topic in rows])


def loss_fn(model: nn.Module, ids: torch.Tensor, mask: torch.Tensor, topics: torch.Tensor):
    return nn.functional.cross_entropy(model(ids, mask).logits, topics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=["bf16", "int8", "int4", "fp8"])
    parser.add_argument("--eager", action="store_true", help="train with PyTorch, to compare")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification.from_pretrained(NAME, num_labels=len(TOPICS))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=40)
    training, (*unseen, topics) = examples(slice(8)), examples(slice(8, None))

    def eager_step(*batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := loss_fn(model.train(), *batch)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.eval()
        return loss.detach()

    with transroad.Session(precision=arguments.precision, strict=True) as session:
        step, evaluate = eager_step, model
        if not arguments.eager:
            step = session.add_train_step(model.train(), loss_fn, optimizer, max_grad_norm=1.0)
            evaluate = session.add_graph(model.eval())
        for number, rows in enumerate(torch.randint(len(training[0]), (40, 16)), start=1):
            loss = step(*(column[rows] for column in training))
            schedule.step()
            if number % 10 == 0:
                accuracy = (evaluate(*unseen).logits.argmax(1) == topics).float().mean()
                print(f"step {number}: loss {loss:.3f}, accuracy on new words {accuracy:.2f}")


if __name__ == "__main__":
    main()
