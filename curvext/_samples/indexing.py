"""Layouts through `x[indices]`, read off the indices. Probing would cost passes over all of `logits[mask]`."""

from math import prod

import numpy as np
import torch

from curvext._samples.owners import NOBODY, Owners
from curvext._sweep.ops import LiveOp, Shape
from curvext._torch import kinds
from curvext._torch.checkpoints import Reading


class RowPick:
    """An indexing of the leading axes. `sources` has the flat input row that each output row is a copy of."""

    def __init__(self, op: LiveOp, indices: tuple) -> None:
        shape, count = op.input(0).shape, sum(i.ndim if i.dtype == torch.bool else 1 for i in indices)
        self.rows, self.trailing = shape[:count], (1,) * (len(shape) - count)
        self.sources = torch.arange(prod(self.rows)).view(self.rows)[tuple(i.cpu() for i in indices)].numpy()

    @classmethod
    def of(cls, op: LiveOp) -> "RowPick | None":
        if op.kind != kinds.INDEX:
            return None
        with Reading():
            indices = op.saved("indices")
        return cls(op, indices) if all(i is not None and i.dtype != torch.uint8 for i in indices) else None

    @staticmethod
    def covers(owners: Owners, rows: Shape) -> bool:
        return all(axis < len(rows) for axis in owners.axes)

    @staticmethod
    def _by_row(owners: Owners, rows: Shape) -> np.ndarray:
        return np.broadcast_to(owners.ids.reshape(owners.ids.shape[: len(rows)]), rows)

    def forward(self, owners: Owners) -> Owners:
        return Owners(self._by_row(owners, self.rows).ravel()[self.sources].reshape(self.sources.shape + self.trailing))

    def backward(self, owners: Owners) -> Owners | None:
        """Return the input's layout, or None if two samples read one row."""
        readers, ids = self._by_row(owners, self.sources.shape), np.full(prod(self.rows), NOBODY)
        np.maximum.at(ids, self.sources, readers)
        agree = ((ids[self.sources] == readers) | (readers == NOBODY)).all()
        return Owners(ids.reshape(self.rows + self.trailing)) if agree else None
