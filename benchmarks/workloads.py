"""The named workloads: a model and the inputs that it is called with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.decoder import Decoder
from benchmarks.models import GPT2, MINILM, MOBILENET, RESNET, SMOLLM, VIT, Model
from benchmarks.training import labelled_images, small_cnn

Inputs = dict[str, torch.Tensor]

POSITION, CACHE_LENGTH = 64, 128
WORDS = range(1000, 30000)


def _draw(words: range, *shape: int) -> torch.Tensor:
    return torch.randint(words.start, words.stop, shape)


def tokens(batch: int, length: int, padded_from: int | None = None, words: range = WORDS) -> Inputs:
    """Random word pieces. Every second row is padding from position `padded_from` on."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    if padded_from is not None:
        mask[1::2, padded_from:] = 0
    return {"input_ids": _draw(words, *mask.shape) * mask, "attention_mask": mask}


def images(batch: int, side: int = 224) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def next_token(batch: int, words: range = WORDS) -> Inputs:
    return {"input_ids": _draw(words, batch, 1), "position": torch.tensor(POSITION)}


def after_a_prompt(model: torch.nn.Module, words: range = WORDS) -> torch.nn.Module:
    decoder = Decoder(model, CACHE_LENGTH).eval()
    with torch.no_grad():
        decoder(_draw(words, 1, POSITION), torch.tensor(0))
    return decoder


@dataclass(frozen=True)
class Workload:
    model: Model | Callable[[], torch.nn.Module]
    """One without a pretrained form is trained."""
    inputs: Callable[[int], Inputs]
    cpu_batch: int
    gpu_batch: int
    prepare: Callable[[torch.nn.Module], torch.nn.Module] = lambda model: model

    @property
    def trains(self) -> bool:
        return not isinstance(self.model, Model)

    def load(
        self, device: str, random_weights: bool = False, dtype: torch.dtype = torch.float32
    ) -> tuple[torch.nn.Module, Inputs]:
        """The model and its keyword arguments."""
        torch.manual_seed(0)
        model = self.model.load(random_weights) if isinstance(self.model, Model) else self.model()
        torch.manual_seed(0)
        model = self.prepare(model)
        batch = self.cpu_batch if device == "cpu" else self.gpu_batch
        inputs = {
            name: tensor.to(device, dtype if tensor.is_floating_point() else None)
            for name, tensor in self.inputs(batch).items()
        }
        return model.to(device, dtype), inputs


WORKLOADS = {
    "minilm-1": Workload(MINILM, partial(tokens, length=16), 1, 1),
    "minilm-8": Workload(MINILM, partial(tokens, length=128, padded_from=100), 8, 256),
    "resnet-1": Workload(RESNET, images, 1, 1),
    "resnet-8": Workload(RESNET, images, 8, 128),
    "mobilenet": Workload(MOBILENET, partial(images, side=192), 2, 128),
    "vit-1": Workload(VIT, images, 1, 64),
    "gpt2-decode": Workload(GPT2, next_token, 1, 1, after_a_prompt),
    "smollm-decode": Workload(SMOLLM, next_token, 1, 1, after_a_prompt),
    "cnn-train": Workload(small_cnn, labelled_images, 32, 1024),
}
