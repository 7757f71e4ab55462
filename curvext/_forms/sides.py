"""The two sides of an outer product, and their second moments: the raw material of Kronecker factors."""

from collections.abc import Hashable, Iterable
from math import prod

import torch
from torch import Tensor

from curvext._memory import Scratch, chunk_size, spans

_STRIP = 160  # Rows of a symmetric matrix that one product fills. Narrower strips waste less, but run slower.


def second_moment(chunks: Iterable[Tensor], diagonal: bool) -> Tensor:
    """Return Σ xxᵀ, or its diagonal, over the rows x of the chunks. Half is computed and half mirrored."""
    total = None
    for rows in chunks:
        width = rows.shape[1]
        if total is None:
            total = rows.new_zeros(width if diagonal else (width, width))
        if diagonal:
            total += rows.square().sum(0)
            continue
        for strip in spans(width, _STRIP):
            total[strip, strip.start :].addmm_(rows[:, strip].T, rows[:, strip.start :])
    assert total is not None
    for strip in () if diagonal else spans(len(total), _STRIP):
        total[strip.stop :, strip] = total[strip, strip.stop :].T
    return total


class Side:
    """One vector of `width` entries for each column, sample and position."""

    width: int
    always_diagonal = False

    def moment(self, diagonal: bool, scratch: Scratch) -> Tensor:
        """Return Σ xxᵀ over all the vectors, or its diagonal."""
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

    def moment(self, diagonal: bool, scratch: Scratch) -> Tensor:
        rows = self.values.flatten(0, -2)
        most = chunk_size(rows.device) // max(self.width, 1) if diagonal else len(rows)
        return second_moment((rows[span] for span in spans(len(rows), most)), diagonal)

    def sums(self) -> Tensor:
        return self.values.sum(-2, keepdim=True)

    def identity(self) -> Hashable:
        return memory_key(self.values)


class Pixels(Side):
    """`[V, N, frames, width, *pixels]`."""

    def __init__(self, maps: Tensor) -> None:
        self.maps, self.width = maps, maps.shape[3]

    def moment(self, diagonal: bool, scratch: Scratch) -> Tensor:
        maps = self.maps.flatten(0, 2).flatten(2)
        chunks = (maps[span] for span in spans(len(maps), chunk_size(maps.device) // prod(maps.shape[1:])))
        if maps.stride(1) == 1:
            return second_moment((chunk.mT.flatten(0, 1) for chunk in chunks), diagonal)
        return second_moment((scratch.copy("pixels", chunk.transpose(0, 1)).flatten(1).T for chunk in chunks), diagonal)

    def sums(self) -> Tensor:
        return self.maps.flatten(4).sum((2, 4)).unsqueeze(-2)


class OneHot(Side):
    """Indices `[N, T]`, each standing for a unit vector times its weight."""

    always_diagonal = True

    def __init__(self, ids: Tensor, weights: Tensor, width: int) -> None:
        self.ids, self.weights, self.width = ids, weights, width

    def moment(self, diagonal: bool, scratch: Scratch) -> Tensor:
        return self.weights.new_zeros(self.width).index_add_(0, self.ids.flatten(), self.weights.flatten().square())

    def sums(self) -> Tensor:
        counts = torch.zeros(len(self.ids), self.width, dtype=self.weights.dtype, device=self.ids.device)
        return counts.scatter_add_(1, self.ids, self.weights).unsqueeze(-2)
