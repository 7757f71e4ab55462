"""A change in the order of axes, as a module."""

from torch import Tensor, nn

__all__ = ["Permute"]


class Permute(nn.Module):
    """`input.permute(*dims)`, or with `init_transpose`, `input.transpose(*dims)`. The samples' axis may move too."""

    def __init__(self, *dims: int, init_transpose: bool = False) -> None:
        super().__init__()
        self.dims, self.init_transpose = dims, init_transpose

    def forward(self, input: Tensor) -> Tensor:
        return input.transpose(*self.dims) if self.init_transpose else input.permute(self.dims)
