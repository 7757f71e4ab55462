"""The layout of samples in one tensor."""

from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from math import prod

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import cached
from curvext._engine.graph.ops import Shape

NOBODY = -1  # Owns the elements on which no prediction depends.


class Owners:
    """The sample of each element, as an array that broadcasts to the tensor. Immutable and hashable."""

    def __init__(self, ids: np.ndarray) -> None:
        for axis in reversed(range(ids.ndim)):
            if ids.shape[axis] != 1:
                first = ids[(slice(None),) * axis + (slice(1),)]
                if ids.size and (ids.strides[axis] == 0 or (ids == first).all()):
                    ids = first
        ids = ids if ids.size else np.full((1,) * ids.ndim, NOBODY)
        self._key = ids.shape, ids.astype(np.int32, copy=False).tobytes()
        self.ids = np.frombuffer(self._key[1], np.int32).reshape(ids.shape)
        self.axes, self.nbytes = tuple(axis for axis, size in enumerate(ids.shape) if size > 1), self.ids.nbytes

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Owners) and self._key == other._key

    @cached_property
    def present(self) -> frozenset[int]:
        """The samples that own something."""
        return frozenset(np.flatnonzero(np.bincount(self.ids.ravel() + 1)[1:]).tolist())

    @cached_property
    def is_whole(self) -> bool:
        """Whether each element has an owner."""
        return bool(self.ids.min() > NOBODY)

    @cached
    def tensor(self, device: torch.device) -> Tensor:
        """Return the ids on a device. The tensor is shared, so that they travel once."""
        return torch.tensor(self.ids, dtype=torch.int64, device=device)


@cached
def along(ndim: int, axis: int, n: int, outer: int = 1, inner: int = 1) -> Owners:
    """Return the layout in which one axis unflattens to `[outer, n, inner]`."""
    ids = np.tile(np.arange(n).repeat(inner), outer)
    return Owners(ids.reshape([-1 if i == axis else 1 for i in range(ndim)]))


@cached
def everything(ndim: int) -> Owners:
    """Return the layout of a batch of one."""
    return Owners(np.zeros((1,) * ndim))


def shifted(owners: Owners, offset: int) -> Owners:
    return Owners(np.where(owners.ids == NOBODY, NOBODY, owners.ids + offset)) if offset else owners


@cached
def reshaped(owners: Owners, old: Shape, new: Shape) -> Owners:
    if not prod(old):
        return Owners(np.empty((0,) * len(new)))
    leading = old[: owners.axes[-1] + 1] if owners.axes else ()
    rows = np.broadcast_to(owners.ids.reshape(owners.ids.shape[: len(leading)]), leading).ravel()
    split = next(i for i in range(len(new) + 1) if prod(new[:i]) % len(rows) == 0)
    return Owners(rows.repeat(prod(new[:split]) // len(rows)).reshape(new[:split] + (1,) * (len(new) - split)))


@cached
def moved(owners: Owners, sources: tuple[int | None, ...]) -> Owners | None:
    """Return the layout whose axis i is axis `sources[i]` of this one, or new where that is None.

    The other axes are summed over. If samples meet in that sum, return None.
    """
    kept = [axis for axis in sources if axis is not None]
    dropped = tuple(axis for axis in range(owners.ids.ndim) if axis not in kept)
    if (ids := _collapse(owners.ids, dropped)) is None:
        return None
    shape = [1 if axis is None else ids.shape[axis] for axis in sources]
    return Owners(ids.transpose(*kept, *dropped).reshape(shape))


def merged(layouts: Iterable[Owners]) -> Owners | None:
    """Return the layout that agrees with them all, or None if two of them give an element to different samples."""
    distinct = list(dict.fromkeys(layouts))
    return distinct[0] if len(distinct) == 1 else _merged(tuple(distinct))


@cached
def _merged(layouts: tuple[Owners, ...]) -> Owners | None:
    ids = reduce(np.maximum, (layout.ids for layout in layouts))
    agree = all(((layout.ids == ids) | (layout.ids == NOBODY)).all() for layout in layouts)
    return Owners(ids) if agree else None


@cached
def tidy(owners: Owners, n: int) -> Owners:
    """Give unowned elements to their neighbours' sample, where only one direction makes sense."""
    if len(owners.present) < max(n, 2):  # They may well be an absent sample's.
        return owners
    agreeing = tuple(axis for axis in owners.axes if _collapse(owners.ids, (axis,)) is not None)
    ids = _collapse(owners.ids, agreeing)
    return owners if ids is None else Owners(ids)


def all_owned(owners: Owners) -> Owners:
    """Give unowned elements to some sample, so that a check of the layout covers them too."""
    return Owners(np.where(owners.ids == NOBODY, max(owners.ids.max(), 0), owners.ids))


def _collapse(ids: np.ndarray, axes: Shape) -> np.ndarray | None:
    highest = ids.max(axes, keepdims=True)
    return highest if ((ids == highest) | (ids == NOBODY)).all() else None


def plausible(shape: Shape, n: int, batch_dim: int) -> list[Owners]:
    """Return the regular layouts of n samples that fit a shape, the customary one first."""
    ndim, found = len(shape), []
    if n == 1:
        return [everything(ndim)]
    if batch_dim < ndim and shape[batch_dim] == n:
        found.append(along(ndim, batch_dim, n))
    for axis, size in enumerate(shape):
        if size and size % n == 0:
            folds = [along(ndim, axis, n, 1, size // n), along(ndim, axis, n, size // n, 1)]
            found += folds if batch_dim == 0 else folds[::-1]
    return list(dict.fromkeys(found))


def kept_in_place(owners: Owners, old: Shape, new: Shape) -> Owners | None:
    """Return the same layout for a new shape, if the axes along which samples differ keep their places and sizes."""
    return owners if len(old) == len(new) and all(old[axis] == new[axis] for axis in owners.axes) else None


@cached
def broadcast(owners: Owners, ndim: int) -> Owners:
    added = ndim - owners.ids.ndim
    return Owners(owners.ids.reshape((1,) * added + owners.ids.shape)) if added else owners


def leading(layouts: Sequence[Owners]) -> Owners:
    """Return the layout of a tensor whose elements draw on all of these.

    Where they disagree, as in mixup, one counts and the others are data: the first that keeps the samples in order.
    """
    return merged(layouts) or min(layouts, key=lambda owners: (not is_in_order(owners), owners.axes[:1]))


def is_in_order(owners: Owners) -> bool:
    ids = owners.ids[owners.ids != NOBODY]
    return len(owners.present) > 1 and bool((np.diff(ids) >= 0).all())


def on_leading_axes(owners: Owners, old: Shape, new: Shape) -> Owners | None:
    """Return the same layout for a new shape that begins like the old one, as far as samples differ."""
    count = owners.axes[-1] + 1 if owners.axes else 0
    sources = tuple(axis if axis < count else None for axis in range(len(new)))
    return moved(owners, sources) if old[:count] == new[:count] else None
