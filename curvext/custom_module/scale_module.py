"""A constant factor as a module."""

from torch import Tensor, nn

__all__ = ["ScaleModule"]


class ScaleModule(nn.Module):
    """`weight * input`."""

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, input: Tensor) -> Tensor:
        return self.weight * input
