"""The user's call of `backward`, in one form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

Target = Tensor | GradientEdge


def tensor_of(target: Target) -> Tensor | None:
    return target if isinstance(target, Tensor) else getattr(target.node, "variable", None)


@dataclass
class BackwardCall:
    """The user's call of `backward` or `autograd.grad`.

    Attributes:
        options: Those of `autograd.grad`. None stands for `backward`.
        wants_gradients: False if the pass is for the results alone, and is to leave `.grad` as it is.
        scale: The factor that a `GradScaler` has put on the loss.
    """

    roots: Sequence[Target]
    cotangents: Sequence[Tensor]
    inputs: Sequence[Target] | None = None
    retain_graph: bool = False
    create_graph: bool = False
    options: dict[str, Any] | None = None
    wants_gradients: bool = True
    scale: Tensor | None = None

    def __call__(self, inputs: Sequence[Target] | None) -> Any:
        flags: dict[str, Any] = {"retain_graph": self.retain_graph, "create_graph": self.create_graph}
        if self.options is None:
            return torch.autograd.backward(self.roots, self.cotangents, inputs=inputs, **flags)  # type: ignore[arg-type]
        return torch.autograd.grad(self.roots, inputs, self.cotangents, **flags, **self.options)  # type: ignore[arg-type]
