"""A workload is a network and the shape of its batch. A task is one built, with seeded data."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import models


@dataclass
class Task:
    model: nn.Module
    loss_fn: nn.Module
    inputs: Tensor
    targets: Tensor

    @cached_property
    def trainable(self) -> dict[str, nn.Parameter]:
        """Kept, since walking the modules would be a good part of a small model's step."""
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """The cheapest there is, so that it hides the least of a contender's cost."""
        return torch.optim.SGD(self.trainable.values(), lr=1e-4)

    @cached_property
    def direction(self) -> dict[str, Tensor]:
        """One direction in parameter space, the same on every device."""
        generator = torch.Generator().manual_seed(0)
        return {name: torch.randn(p.shape, generator=generator).to(p) for name, p in self.trainable.items()}

    def loss(self) -> Tensor:
        return self.loss_fn(self.model(self.inputs), self.targets)

    def sample_losses(self, logits: Tensor) -> Tensor:
        """`[N]`: the mean loss of each sample's own predictions."""
        return F.cross_entropy(logits, self.targets, reduction="none").view(len(self.inputs), -1).mean(1)

    def zero_grad(self) -> None:
        for parameter in self.trainable.values():
            parameter.grad = None

    def gradients(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self.trainable.items() if parameter.grad is not None}

    def plain_step(self) -> None:
        self.zero_grad()
        self.loss().backward()

    def training_step(self) -> None:
        self.plain_step()
        self.optimizer.step()

    def targets_by_sample(self) -> Tensor:
        """`[N, predictions per sample]`: one column for a classifier, one per token for a language model."""
        return self.targets.view(len(self.inputs), -1)

    def matrix_layers(self) -> dict[str, nn.Module]:
        """The trained linear and convolutional layers, untied and without groups: there all define KFAC alike."""
        owners = Counter(weight for _, weight in self.model.named_parameters(remove_duplicate=False))
        return {
            name: layer
            for name, layer in self.model.named_modules()
            if _is_matrix(layer) and layer.weight.requires_grad and owners[layer.weight] == 1
        }


def is_transposed_linear(layer: nn.Module) -> bool:
    """Whether this is GPT-2's linear layer, which stores its weight input side first."""
    return type(layer).__name__ == "Conv1D"


def _is_matrix(layer: nn.Module) -> bool:
    is_dense_convolution = isinstance(layer, nn.Conv2d) and layer.groups == 1
    return isinstance(layer, nn.Linear) or is_transposed_linear(layer) or is_dense_convolution


@dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    batch_size: int
    sample_shape: tuple[int, ...]
    classes: int
    vocabulary: int | None = None  # With one, the inputs are ids.
    labels_each_token: bool = False
    imports: tuple[str, ...] = ()  # The slow ones that `make_model` makes.
    checked_draws: int = 1  # Steps whose mean is checked, where one draw of a sampled quantity is too noisy.

    def build(self, scale: float = 1, device: str = "cpu") -> Task:
        """Make the same model and data on every call and device. `scale` multiplies the batch size."""
        torch.manual_seed(0)
        shape = (max(2, round(self.batch_size * scale)), *self.sample_shape)
        inputs = torch.randint(self.vocabulary, shape) if self.vocabulary else torch.randn(shape)
        targets = torch.randint(self.classes, shape if self.labels_each_token else shape[:1]).flatten()
        return Task(self.make_model().to(device), nn.CrossEntropyLoss(), inputs.to(device), targets.to(device))


def _text(make_model: Callable[[], nn.Module], batch: tuple[int, int], vocabulary: int, *imports: str) -> Workload:
    return Workload(make_model, batch[0], batch[1:], vocabulary, vocabulary, labels_each_token=True, imports=imports)


def _language(family: str, batch: tuple[int, int], vocabulary: int, **sizes: int) -> Workload:
    imports = [_modeling(family), *(["peft"] if "rank" in sizes else [])]
    return _text(partial(models.language_model, family, vocabulary, **sizes), batch, vocabulary, *imports)


def _modeling(family: str) -> str:
    return f"transformers.models.{family}.modeling_{family}"


IMAGE = (3, 32, 32)
WORKLOADS = {
    "mlp": Workload(models.mlp, 256, (784,), 10),
    "3c3d": Workload(models.net_3c3d, 64, IMAGE, 10),
    "allcnnc": Workload(models.all_cnn_c, 16, IMAGE, 100),
    "resnet": Workload(models.resnet, 32, IMAGE, 10),
    "decoder": _text(partial(models.Decoder, tokens=64), (16, 64), 4096),
    "decoder512": _text(partial(models.Decoder, tokens=512), (4, 512), 4096),
    # Nearly all the time of these three goes to Python and to launching operations, as it often does on a GPU.
    "small_mlp": Workload(models.small_mlp, 128, (64,), 10),
    "deep": replace(_language("llama", (4, 8), 64, width=32, depth=16), checked_draws=8),
    "deep_lora": replace(_language("llama", (4, 8), 64, width=32, depth=16, rank=8), checked_draws=8),
    "lora": _language("llama", (8, 128), 4096, width=384, depth=4, rank=8),
    "experts": _language("mixtral", (16, 64), 1024, width=128, depth=2),
    "lstm": Workload(partial(models.Recurrent, 2000), 32, (128,), 10, vocabulary=2000),
    "mobilenet": Workload(models.mobilenet, 8, (3, 96, 96), 10, imports=(_modeling("mobilenet_v2"),)),
    "bags": Workload(partial(models.bags, 100_000), 256, (20,), 10, vocabulary=100_000),
    "distilgpt2": _text(models.DistilGPT2, (8, 128), 50257, _modeling("gpt2")),
}
SMALL_WORKLOADS = [name for name in WORKLOADS if name not in ("decoder512", "distilgpt2")]
