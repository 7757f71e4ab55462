"""Layouts through `x[indices]`, read off the indices. Probing would cost passes over all of `logits[mask]`."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.torch import kinds
from curvext._engine.base.torch.checkpoints import KeepRecomputed
from curvext._engine.graph.graph import Graph
from curvext._engine.graph.ops import LiveOp, Op, Shape
from curvext._engine.samples.owners import NOBODY, Owners


class RowPick:
    """An indexing of the leading axes. `sources` has the flat input row that each output row is a copy of."""

    def __init__(self, op: LiveOp, indices: tuple) -> None:
        shape, count = op.input(0).shape, sum(i.ndim if i.dtype == torch.bool else 1 for i in indices)
        self.rows, self.trailing = shape[:count], (1,) * (len(shape) - count)
        self.sources = (
            torch.arange(prod(self.rows), device="cpu").view(self.rows)[tuple(i.cpu() for i in indices)].numpy()
        )

    @classmethod
    def of(cls, op: LiveOp) -> "RowPick | None":
        indices = _leading_indices(op) if op.kind == kinds.INDEX else None
        return None if indices is None else cls(op, indices)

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


def _leading_indices(op: LiveOp) -> tuple | None:
    with KeepRecomputed():
        indices = op.saved("indices")
    return indices if all(i is not None and i.dtype != torch.uint8 for i in indices) else None


def picks_own_rows(graph: Graph, op: Op, output: Owners, source: Owners) -> Tensor | bool:
    """Tell whether this pass's indices still take each sample's rows from its own, without reading them."""
    if (indices := _leading_indices(graph[op])) is None:
        return False
    count = sum(i.ndim if i.dtype == torch.bool else 1 for i in indices)
    if not RowPick.covers(source, op.input(0).shape[:count]):
        return False
    found = source.tensor(op.device).expand(*op.input(0).shape[:count], *source.ids.shape[count:])[indices]
    expected = output.tensor(op.device)
    return found.ndim == expected.ndim and ((found == expected) | (expected == NOBODY)).all()
