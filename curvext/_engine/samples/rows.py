"""Sorting the rows that a layer saw by sample: `[*rows, ...]` becomes `[N, T, ...]`."""

from functools import cached_property
from math import prod

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import bytes_in, cached, on_device
from curvext._engine.base.torch.tensors import wide
from curvext._engine.graph.ops import Shape
from curvext._engine.samples.owners import NOBODY, Owners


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
        return self.cotangents(tensor).sum(2, dtype=wide(tensor.dtype))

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
        self.owners = owners
        self._after_sum: OwnedRows | None = None
        self._order, self._counts = _order(owners, tuple(shape[axis] for axis in axes), axes, n)
        self.is_regular = isinstance(self._order, tuple)
        self._order_is_plain = axes == (0,) and isinstance(self._order, tuple) and self._order[0] == 1
        self.nbytes = bytes_in([owners, self._order, self._counts])

    @property
    def counts(self) -> np.ndarray:
        return self._counts

    def between(self, start: int, end: int) -> "OwnedRows":
        """For rows along the first axis: return a run of them."""
        ids = np.broadcast_to(self.owners.ids.ravel(), self.size)[start:end]
        return OwnedRows(self.n, (end - start,), (0,), Owners(ids))

    def repeated(self, copies: int, shape: Shape) -> "OwnedRows":
        """Return the rows of several such tensors, joined along the first axis, each with samples of its own."""
        ids = np.broadcast_to(self.owners.ids, (shape[0], *self.owners.ids.shape[1:]))
        ids = np.concatenate([np.where(ids == NOBODY, NOBODY, ids + copy * self.n) for copy in range(copies)])
        return OwnedRows(copies * self.n, (len(ids), *shape[1:]), self.axes, Owners(ids))

    def in_turn(self, tensor: Tensor, leading: int) -> Tensor:
        """Return the rows of each sample in turn, without padding, as one axis after the leading ones."""
        flat, order = self._flat(tensor, leading), np.ravel(self._order)
        order = order[order != NOBODY]
        if len(order) and (np.diff(order) == 1).all():
            return flat.narrow(leading, int(order[0]), len(order))
        return flat.index_select(leading, on_device(order, flat.device))

    def totals(self, numbers: np.ndarray) -> np.ndarray:
        """For rows along the first axis: add up a number of each by sample."""
        ids = np.broadcast_to(self.owners.ids.ravel(), self.size)
        return np.bincount(ids + 1, numbers, self.n + 1)[1:].astype(int)

    def summed(self, tensor: Tensor) -> Tensor:
        if self._order_is_plain and self._order[1] > 1:
            return super().summed(tensor)
        if self._order_is_plain and self._order[1] == 1:
            return tensor
        if within := [1 + axis for axis in self.axes if axis not in self.owners.axes and tensor.shape[1 + axis] != 1]:
            tensor = tensor.sum(within, keepdim=True, dtype=wide(tensor.dtype))
        sorted_rows = self._narrowed(tuple(tensor.shape[1:])).cotangents(tensor)
        return sorted_rows.squeeze(2) if sorted_rows.shape[2] == 1 else sorted_rows.sum(2, dtype=wide(tensor.dtype))

    def _narrowed(self, shape: Shape) -> "OwnedRows":
        if self._after_sum is None:
            self._after_sum = OwnedRows(self.n, shape, self.axes, self.owners)
        return self._after_sum

    def inputs(self, tensor: Tensor) -> Tensor:
        return self._sorted(self._flat(tensor, 0), 0)

    def cotangents(self, tensor: Tensor) -> Tensor:
        return self._sorted(self._flat(tensor, 1), 1)

    def _sorted(self, flat: Tensor, axis: int) -> Tensor:
        if isinstance(self._order, tuple):
            outer, inner = self._order
            if outer == 1:
                return flat.unsqueeze(axis + 1) if inner == 1 else torch.unflatten(flat, axis, (self.n, inner))
            return flat.unflatten(axis, (outer, self.n, inner)).transpose(axis, axis + 1).flatten(axis + 1, axis + 2)
        places = on_device(self._places, flat.device)  # One transfer for both.
        rows = flat.index_select(axis, places[: self._order.size]).index_fill_(axis, places[self._order.size :], 0)
        return torch.unflatten(rows, axis, self._order.shape)

    @cached_property
    def _places(self) -> np.ndarray:
        """The row to read for each place, and then the places that are padding."""
        order = np.ravel(self._order)
        return np.concatenate([order.clip(min=0), np.flatnonzero(order == NOBODY)])


@cached
def _order(owners: Owners, sizes: Shape, axes: Shape, n: int) -> tuple[tuple[int, int] | np.ndarray, np.ndarray]:
    """Return how to sort the rows, and how many each sample has.

    The way is `(outer, inner)` if they unflatten to `[outer, n, inner]`, else their indices `[n, T]`.
    """
    ids = np.broadcast_to(owners.ids.reshape([owners.ids.shape[axis] for axis in axes]), sizes).ravel()
    if not len(ids):
        return (1, 0), np.zeros(n, int)
    each, rest = divmod(len(ids), n)
    # Where rows are regular, no later sample begins before `inner` of them.
    start = int(np.argmax(ids > 0)) or each
    for inner in () if rest else (d for d in range(min(start, each), 0, -1) if each % d == 0):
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
