"""The two sides of an outer product, and their second moments: the raw material of Kronecker factors."""

from collections.abc import Hashable
from math import prod

import torch
from torch import Tensor

from curvext._engine.base.torch.tensors import wide
from curvext._engine.forms.kernels.memory import Scratch, spans
from curvext._engine.forms.kernels.moment import Moment


class Side:
    """One vector of `width` entries for each column, sample and position."""

    width: int
    always_diagonal = False

    def add_to(self, moment: Moment, scale: float, scratch: Scratch) -> None:
        """Add scale · xxᵀ for each of the vectors."""
        raise NotImplementedError

    def sums(self) -> Tensor:
        """Return the sums over positions, `[..., N, groups, width]`."""
        raise NotImplementedError

    def identity(self) -> Hashable:
        """Return a key that is equal for sides that read the same memory alike, while both are alive."""
        return self


def memory_key(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class Vectors(Side):
    """`[..., N, T, width]`."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.width = values, values.shape[-1]

    def add_to(self, moment: Moment, scale: float, scratch: Scratch) -> None:
        moment.add_rows(self.values.flatten(0, -2), scale)

    def sums(self) -> Tensor:
        return self.values.sum(-2, keepdim=True, dtype=wide(self.values.dtype))

    def identity(self) -> Hashable:
        return memory_key(self.values)


class GroupedVectors(Vectors):
    """`[N, groups, T, width]`. Their moment is averaged over the groups."""

    def add_to(self, moment: Moment, scale: float, scratch: Scratch) -> None:
        super().add_to(moment, scale / self.values.shape[1], scratch)

    def sums(self) -> Tensor:
        return self.values.sum(2, dtype=wide(self.values.dtype))


class Pixels(Side):
    """`[V, N, frames, width, *pixels]`."""

    def __init__(self, maps: Tensor) -> None:
        self.maps, self.width = maps, maps.shape[3]

    def add_to(self, moment: Moment, scale: float, scratch: Scratch) -> None:
        maps = self.maps.flatten(0, 2).flatten(2)
        for span in spans(len(maps), moment.chunk_size(maps.device) // prod(maps.shape[1:])):
            if maps.stride(1) == 1:
                moment.add_rows(maps[span].mT.flatten(0, 1), scale)
            else:
                moment.add_rows(scratch.copy("pixels", maps[span].transpose(0, 1)).flatten(1).T, scale)

    def sums(self) -> Tensor:
        return self.maps.flatten(4).sum((2, 4), dtype=wide(self.maps.dtype)).unsqueeze(-2)


class OneHot(Side):
    """Indices `[N, T]`, each standing for a unit vector times its weight."""

    always_diagonal = True

    def __init__(self, ids: Tensor, weights: Tensor, width: int) -> None:
        self.ids, self.weights, self.width = ids, weights, width

    def add_to(self, moment: Moment, scale: float, scratch: Scratch) -> None:
        counts = self.weights.new_zeros(self.width).index_add_(0, self.ids.flatten(), self.weights.flatten().square())
        moment.add(counts, scale)

    def sums(self) -> Tensor:
        counts = torch.zeros(len(self.ids), self.width, dtype=self.weights.dtype, device=self.ids.device)
        return counts.scatter_add_(1, self.ids, self.weights).unsqueeze(-2)
