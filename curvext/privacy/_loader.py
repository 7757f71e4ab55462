"""Poisson sampling, in pieces of a bounded size."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, default_collate

from curvext._engine import Group, gather, positive_integer, warn
from curvext.privacy._empty import empty_batch
from curvext.privacy._randomness import drawing_from, fresh_secret, require_generator, require_no_seed, stream


def sample_rate(batch_size: float, dataset_size: int) -> float:
    positive_integer("dataset_size", dataset_size)
    if isinstance(batch_size, bool) or not isinstance(batch_size, Real) or not 0 < float(batch_size) <= dataset_size:
        raise ValueError(
            f"batch_size must be above 0 and at most the {dataset_size} samples of the data set, not {batch_size!r}."
        )
    return float(batch_size / dataset_size)


@dataclass(frozen=True)
class _Collator:
    """Makes a piece from indices."""

    dataset: Any
    collate: Callable[[list], Any]

    def __call__(self, indices: list[int]) -> Any:
        if not indices:
            return empty_batch(self.dataset[0], self.collate)
        fetch_all = getattr(self.dataset, "__getitems__", None)
        return self.collate(fetch_all(indices) if fetch_all else [self.dataset[index] for index in indices])


class _PiecesOfBatch:
    """One rank's part of one batch. Each piece is loaded when it is reached."""

    def __init__(self, collator: _Collator, parts: list[list[int]], source: np.random.Generator) -> None:
        self._collator, self._parts, self._source = collator, parts, source

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Any]:
        """The caller's loop runs inside too, so what it draws for a piece is secret as well."""
        kind = torch.accelerator.current_accelerator(check_available=True)
        devices = [] if kind is None else [torch.device(kind.type, torch.accelerator.current_device_index())]
        with drawing_from(self._source, devices):
            yield from map(self._collator, self._parts)


@dataclass(frozen=True)
class _PoissonLoader:
    """Each pass over it draws new batches.

    All ranks draw the same batch and keep their own shard of it, so they agree on the pieces without talking.
    """

    collator: _Collator
    rate: float
    piece_size: int
    steps: int
    generator: torch.Generator | None
    group: Group

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[_PiecesOfBatch]:
        secret = gather(fresh_secret(self.generator), self.group)[0]
        source = stream(secret, "inclusions")
        rank, ranks = (0, 1) if self.group is None else (self.group.rank(), self.group.size())
        size = len(self.collator.dataset)
        for step in range(self.steps):
            # This is a coin for each sample, in a time that grows with the batch alone.
            batch = np.sort(source.choice(size, source.binomial(size, self.rate), replace=False, shuffle=False))
            count = max(1, math.ceil(np.bincount(batch % ranks, minlength=1).max() / self.piece_size))
            parts = _split(batch[batch % ranks == rank].tolist(), count, self.piece_size)
            yield _PiecesOfBatch(self.collator, parts, stream(secret, "loading", rank, step))


def _split(indices: list[int], count: int, most: int) -> list[list[int]]:
    """Fill the pieces in turn, so that their shapes repeat, but leave none empty that need not be."""
    bounds = [max(k, min(k * most, len(indices) - (count - k))) for k in range(count + 1)]
    return [indices[start:end] for start, end in zip(bounds, bounds[1:])]


def poisson_loader(
    dataset: Any,
    batch_size: float,
    *,
    piece_size: int | None = None,
    steps: int | None = None,
    collate_fn: Callable[[list], Any] | None = None,
    generator: torch.Generator | None = None,
    group: Group = None,
) -> _PoissonLoader:
    """Return an iterable of steps, each an iterable of pieces. Both have a `len`.

    Each step includes each sample independently, with probability batch_size / len(dataset), as
    `PrivacyEngine.epsilon` assumes. It has at least one piece, and equally many on each rank. A piece may be empty:
    it then has the structure of the others, with no rows. While a step's pieces are gone through, the global generators
    of torch, NumPy and Python draw from a secret stream.

    Args:
        dataset: Anything with `len` and integer indices. Each rank passes the whole of it.
        batch_size: The expected number of samples in a step, over all ranks.
        piece_size: The most samples in a piece. By default a rank's part of a batch is one piece.
        steps: By default one epoch's worth: len(dataset) / batch_size, rounded up.
        collate_fn: Makes a piece from a list of samples, as for a `DataLoader`.
        generator: Makes the draws repeatable, so its seed must stay secret, and a resumed run must restore its state.
            By default the operating system seeds each pass. With a group, the first rank's counts.
        group: The ranks that share each batch. Each sample belongs to one of them.
    """
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"Poisson sampling needs a data set with len() and indices, not a {type(dataset).__name__}. Pass a list or "
            "a map-style Dataset, such as a DataLoader's .dataset."
        )
    require_generator(generator)
    require_no_seed(collate_fn)
    rate = sample_rate(batch_size, len(dataset))
    piece_size = len(dataset) if piece_size is None else positive_integer("piece_size", piece_size)
    steps = math.ceil(len(dataset) / batch_size) if steps is None else positive_integer("steps", steps)
    if group is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        warn(
            "poisson_loader has no group, so each rank draws from the whole data set. If the ranks train one model, a "
            "sample can then count several times in a step, and epsilon is wrong. Pass group=dist.group.WORLD."
        )
    return _PoissonLoader(_Collator(dataset, collate_fn or default_collate), rate, piece_size, steps, generator, group)
