"""The inputs of a call with some samples changed, or left out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from curvext._engine import Owners, along, noise

Changes = Mapping[int, Tensor]  # New tensors, by the `id` of the old ones.
_HUGE = 1000.0


class Holder(NamedTuple):
    """An input with the sample of each entry. One that does not define the samples just has a row for each."""

    tensor: Tensor
    owners: Owners
    defines: bool

    def axis(self, n: int) -> int | None:
        """Return the axis along which the samples lie in order, one entry for each."""
        axes = self.owners.axes
        return axes[0] if len(axes) == 1 and self.owners == along(self.tensor.ndim, axes[0], n) else None


def without_first_half(holders: Sequence[Holder], n: int) -> tuple[Changes, int]:
    """Return the changes, if the samples are rows, and how many are left out: an odd number, so that parity shifts."""
    axes, count = [holder.axis(n) for holder in holders], (n - 2) // 2 | 1
    if None in axes:
        return {}, count
    return {id(h.tensor): h.tensor.narrow(axis or 0, count, n - count) for h, axis in zip(holders, axes)}, count


def changed(holders: Sequence[Holder], n: int, chosen: np.ndarray, is_huge: bool) -> Changes:
    """The chosen samples become copies of another, which is valid for any model, and then differ from it."""
    sources = np.where(chosen, np.flatnonzero(~chosen)[-1], np.arange(n)) if not chosen.all() else None
    changes = {}
    for holder in (holder for holder in holders if holder.tensor.numel()):
        tensor, axis = holder.tensor.detach(), holder.axis(n)
        if is_copied := axis is not None and sources is not None:
            tensor = tensor.index_select(axis or 0, torch.tensor(sources, device=tensor.device))
        if holder.defines and (is_huge or not is_copied or tensor.is_floating_point()):
            tensor = _disturbed(tensor, holder.owners, chosen, is_huge, has_rows=axis is not None)
        changes[id(holder.tensor)] = tensor
    return changes


def _disturbed(tensor: Tensor, owners: Owners, chosen: np.ndarray, is_huge: bool, has_rows: bool) -> Tensor:
    """A huge change also makes all of a sample's tokens alike, so that they crowd one expert."""
    ids = owners.ids
    mask = np.append(chosen, False)[ids]
    if tensor.is_floating_point() or tensor.is_complex():
        factors = noise(tensor.shape, tensor.dtype, tensor.device)
        alike = tensor[:, :1] if owners.axes == (0,) and tensor.ndim > 2 else tensor
        new = (alike + factors / 8) * _HUGE if is_huge else tensor * factors / 2
    else:  # The least value is a valid index in any column.
        new = tensor.amin(1, keepdim=True) if owners.axes == (0,) and tensor.ndim > 1 else tensor.min()
        for axis in () if has_rows else owners.axes[-1:]:  # The ends of a packed document may be what delimits it.
            inner = (np.roll(ids, 1, axis) == ids) & (np.roll(ids, -1, axis) == ids)
            mask = mask & inner if inner.any() else mask
    return torch.where(torch.tensor(mask, device=tensor.device), new, tensor)
