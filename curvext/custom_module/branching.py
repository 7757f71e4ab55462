"""Branches as modules."""

from collections import OrderedDict
from functools import reduce

import torch
from torch import Tensor, nn

__all__ = ["Parallel", "SumModule"]


class SumModule(nn.Module):
    """The sum of its arguments."""

    def forward(self, *input: Tensor) -> Tensor:
        return reduce(torch.add, input)


# Both containers derive from `Sequential`, so that `backpack` calls no hook on them.
class _Branch(nn.Sequential):
    """The outputs of its modules for one input."""

    def forward(self, input: Tensor) -> tuple[Tensor, ...]:
        return tuple(module(input) for module in self)


class Parallel(nn.Sequential):
    """Gives one input to several modules, and merges their outputs. Its parameters are named as in BackPACK.

    Args:
        *args: Modules, or one `OrderedDict` of them, as for `nn.Sequential`.
        merge_module: Takes each output as an argument. By default a `SumModule`.
    """

    def __init__(self, *args: nn.Module | OrderedDict[str, nn.Module], merge_module: nn.Module | None = None) -> None:
        super().__init__()
        self.branch = _Branch(*args)  # type: ignore[arg-type]
        self.merge = SumModule() if merge_module is None else merge_module

    def forward(self, input: Tensor) -> Tensor:
        return self.merge(*self.branch(input))
