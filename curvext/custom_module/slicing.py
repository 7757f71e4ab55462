"""Indexing as a module."""

from torch import Tensor, nn

__all__ = ["Slicing"]


class Slicing(nn.Module):
    """`input[slice_info]`, with a slice or an integer for each leading axis."""

    def __init__(self, slice_info: tuple[slice | int, ...]) -> None:
        super().__init__()
        self.slice_info = slice_info

    def forward(self, input: Tensor) -> Tensor:
        return input[self.slice_info]
