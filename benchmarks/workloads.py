"""The named workloads: a model and the inputs that it is called with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.models import MINILM, RESNET, VIT, Model

Inputs = dict[str, torch.Tensor]


def tokens(batch: int, length: int, padded_from: int | None = None) -> Inputs:
    """Random word pieces. Every second row is padding from position `padded_from` on."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    if padded_from is not None:
        mask[1::2, padded_from:] = 0
    return {"input_ids": torch.randint(1000, 30000, mask.shape) * mask, "attention_mask": mask}


def images(batch: int) -> Inputs:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


@dataclass(frozen=True)
class Workload:
    model: Model
    inputs: Callable[[int], Inputs]
    cpu_batch: int
    gpu_batch: int

    def load(self, device: str, random_weights: bool = False) -> tuple[torch.nn.Module, Inputs]:
        """The model and its keyword arguments: float32 on a CPU, bfloat16 on a GPU."""
        model = self.model.load(random_weights)
        torch.manual_seed(0)
        if device == "cpu":
            return model, self.inputs(self.cpu_batch)
        inputs = {
            name: tensor.to(device, torch.bfloat16 if tensor.is_floating_point() else None)
            for name, tensor in self.inputs(self.gpu_batch).items()
        }
        return model.to(device, torch.bfloat16), inputs


WORKLOADS = {
    "minilm-1": Workload(MINILM, partial(tokens, length=16), 1, 1),
    "minilm-8": Workload(MINILM, partial(tokens, length=128, padded_from=100), 8, 256),
    "resnet-1": Workload(RESNET, images, 1, 1),
    "resnet-8": Workload(RESNET, images, 8, 128),
    "vit-1": Workload(VIT, images, 1, 64),
}
