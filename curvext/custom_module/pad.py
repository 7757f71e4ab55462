"""Padding as a module."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["Pad"]


class Pad(nn.Module):
    """`F.pad(input, pad, mode, value)`."""

    def __init__(self, pad: Sequence[int], mode: str = "constant", value: float = 0.0) -> None:
        super().__init__()
        self.pad, self.mode, self.value = pad, mode, value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.pad, self.mode, self.value)
