"""Sorting the rows that a layer saw by sample: `[*rows, ...]` becomes `[N, T, ...]`."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from curvext._kernels.memory import at_least_float32
from curvext._samples.owners import NOBODY, Owners, remembered
from curvext._sweep.ops import Shape


class Rows:
    """Rows that all n samples share. Their cotangents come with a sample axis already.

    `axes` are the axes of the layer's output that count rows. Its input has them at the same places.
    """

    def __init__(self, n: int, shape: Shape, axes: Shape) -> None:
        self.n, self.axes = n, axes
        self.size = prod(shape[axis] for axis in axes)

    @property
    def counts(self) -> np.ndarray:
        """The number of rows of each sample, padding apart."""
        return np.full(self.n, self.size)

    def inputs(self, tensor: Tensor) -> Tensor:
        """Return `[N, T, *other axes]`."""
        flat = self._flat(tensor, 0)
        return flat.expand(self.n, *flat.shape)

    def cotangents(self, tensor: Tensor) -> Tensor:
        """Return `[V, N, T, *other axes]`."""
        return self._flat(tensor, 2)

    def summed(self, tensor: Tensor) -> Tensor:
        """Return cotangents `[V, N, *other axes]`, added up over each sample's rows."""
        return at_least_float32(self.cotangents(tensor)).sum(2)

    def _flat(self, tensor: Tensor, leading: int) -> Tensor:
        """Join the row axes into one, placed after the leading axes."""
        if self.axes == (0,):
            return tensor
        if self.axes != tuple(range(len(self.axes))):
            places = tuple(range(leading, leading + len(self.axes)))
            tensor = tensor.movedim(tuple(leading + axis for axis in self.axes), places)
        return tensor.reshape(*tensor.shape[:leading], self.size, *tensor.shape[leading + len(self.axes) :])


class OwnedRows(Rows):
    """Rows that each belong to one sample. A sample with fewer than T is padded with zeros."""

    def __init__(self, n: int, shape: Shape, axes: Shape, owners: Owners) -> None:
        super().__init__(n, shape, axes)
        self._owners = owners
        self._order, self._counts = _order(owners, tuple(shape[axis] for axis in axes), axes, n)

    @property
    def counts(self) -> np.ndarray:
        return self._counts

    def summed(self, tensor: Tensor) -> Tensor:
        tensor = at_least_float32(tensor)
        if self.axes == (0,) and isinstance(self._order, tuple) and self._order == (1, 1):
            return tensor
        if within := [1 + axis for axis in self.axes if axis not in self._owners.axes and tensor.shape[1 + axis] != 1]:
            tensor = tensor.sum(within, keepdim=True)
        sorted_rows = OwnedRows(self.n, tensor.shape[1:], self.axes, self._owners).cotangents(tensor)
        return sorted_rows.squeeze(2) if sorted_rows.shape[2] == 1 else sorted_rows.sum(2)

    def inputs(self, tensor: Tensor) -> Tensor:
        return self._sorted(self._flat(tensor, 0), 0)

    def cotangents(self, tensor: Tensor) -> Tensor:
        return self._sorted(self._flat(tensor, 1), 1)

    def _sorted(self, flat: Tensor, axis: int) -> Tensor:
        if isinstance(self._order, tuple):
            outer, inner = self._order
            if outer == 1:
                return flat.unsqueeze(axis + 1) if inner == 1 else flat.unflatten(axis, (self.n, inner))
            return flat.unflatten(axis, (outer, self.n, inner)).transpose(axis, axis + 1).flatten(axis + 1, axis + 2)
        index = torch.from_numpy(self._order).to(flat.device)
        rows = flat.index_select(axis, index.flatten().clamp(min=0)).unflatten(axis, index.shape)
        return rows.masked_fill_((index == NOBODY).view(*index.shape, *[1] * (flat.ndim - axis - 1)), 0)


@remembered
def _order(owners: Owners, sizes: Shape, axes: Shape, n: int) -> tuple[tuple[int, int] | np.ndarray, np.ndarray]:
    """Return how to sort the rows, and how many each sample has.

    The way is `(outer, inner)` if they unflatten to `[outer, n, inner]`, else their indices `[n, T]`.
    """
    ids = np.broadcast_to(owners.ids.reshape([owners.ids.shape[axis] for axis in axes]), sizes).ravel()
    each, rest = divmod(len(ids), n)
    for inner in () if rest else (d for d in range(each, 0, -1) if each % d == 0):
        if ((ids == np.arange(len(ids)) // inner % n) | (ids == NOBODY)).all():
            return (each // inner, inner), np.full(n, each)
    (owned,) = np.nonzero(ids != NOBODY)
    place = rank_within_sample(ids[owned])
    index = np.full((n, place.max(initial=0) + 1), NOBODY)
    index[ids[owned], place] = owned
    return index, np.bincount(ids[owned], minlength=n)


def rank_within_sample(ids: np.ndarray) -> np.ndarray:
    """Number the items of each sample from zero, in the order given."""
    order = np.argsort(ids, kind="stable")
    ranks = np.empty(len(ids), np.int64)
    ranks[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return ranks
