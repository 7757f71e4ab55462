"""Picking one of a layer's outputs, as a module."""

from typing import Any

from torch import nn

__all__ = ["ReduceTuple"]


class ReduceTuple(nn.Module):
    """`input[index]`, for a tuple such as a recurrent layer returns."""

    def __init__(self, index: int = 0) -> None:
        super().__init__()
        self.index = index

    def forward(self, input: tuple) -> Any:
        return input[self.index]
