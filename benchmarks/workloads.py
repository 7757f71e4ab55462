"""A workload is a network and the shape of its batch. A task is one built, with seeded data."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import models


@dataclass
class Task:
    model: nn.Module
    loss_fn: nn.Module
    inputs: Tensor
    targets: Tensor

    def loss(self) -> Tensor:
        return self.loss_fn(self.model(self.inputs), self.targets)

    def plain_step(self) -> None:
        self.model.zero_grad()
        self.loss().backward()

    def targets_by_sample(self) -> Tensor:
        """`[N, predictions per sample]`: one column for a classifier, one per token for a language model."""
        return self.targets.view(len(self.inputs), -1)

    def matrix_layers(self) -> dict[str, nn.Module]:
        """The linear and convolutional layers with a weight of their own, on which all define KFAC alike."""
        owners = Counter(weight for _, weight in self.model.named_parameters(remove_duplicate=False))
        return {
            name: layer
            for name, layer in self.model.named_modules()
            if (isinstance(layer, nn.Linear | nn.Conv2d) or is_transposed_linear(layer)) and owners[layer.weight] == 1
        }


def is_transposed_linear(layer: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, which stores its weight input side first."""
    return type(layer).__name__ == "Conv1D"


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    batch_size: int
    sample_shape: tuple[int, ...]
    classes: int
    reads_tokens: bool = False

    def build(self, scale: float = 1) -> Task:
        """Make the same model and data on every call. `scale` multiplies the batch size."""
        torch.manual_seed(0)
        shape = (max(2, round(self.batch_size * scale)), *self.sample_shape)
        if self.reads_tokens:
            inputs, targets = torch.randint(self.classes, shape), torch.randint(self.classes, shape).flatten()
        else:
            inputs, targets = torch.randn(shape), torch.randint(self.classes, shape[:1])
        return Task(self.make_model(), nn.CrossEntropyLoss(), inputs, targets)


IMAGE = (3, 32, 32)
WORKLOADS = {
    "mlp": Workload(models.mlp, 256, (784,), 10),
    "3c3d": Workload(models.net_3c3d, 64, IMAGE, 10),
    "allcnnc": Workload(models.all_cnn_c, 16, IMAGE, 100),
    "resnet": Workload(models.resnet, 32, IMAGE, 10),
    "decoder": Workload(partial(models.Decoder, tokens=64), 16, (64,), 4096, reads_tokens=True),
    "decoder512": Workload(partial(models.Decoder, tokens=512), 4, (512,), 4096, reads_tokens=True),
    "distilgpt2": Workload(models.DistilGPT2, 8, (128,), 50257, reads_tokens=True),
}
SMALL_WORKLOADS = ["mlp", "3c3d", "allcnnc", "resnet", "decoder"]
