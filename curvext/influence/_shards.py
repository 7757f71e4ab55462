"""Writing one rank's rows into shards, and taking over those that an interrupted `add` has left."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from curvext.influence._folder import BatchRecord, Folder

# A shard is written once it has this size or this age, which is the most that an interruption can cost.
SHARD_BYTES, SHARD_SECONDS = 2**26, 60
_SAME = 1e-3  # The relative difference of rows that were computed twice.


class _Leftover(NamedTuple):
    """Where a batch's rows lie."""

    file: str
    rows: slice
    ends_file: bool


class ShardWriter:
    """Takes the rows of one batch after another.

    Attributes:
        shards: The name and the number of rows of each file so far.
    """

    def __init__(self, folder: Folder, after: int) -> None:
        self._folder, self._after = folder, after
        self.shards: list[tuple[str, int]] = []
        self._rows: list[Tensor] = []
        self._batches: list[BatchRecord] = []
        self._bytes, self._since = 0, time.monotonic()
        self._leftovers: dict[str | None, _Leftover] = {}
        self._trusts_leftovers = False
        for file, batches in folder.unfinished(after):
            start = 0
            for number, (checksum, rows) in enumerate(batches, 1):
                self._leftovers[checksum] = _Leftover(file, slice(start, start + rows), number == len(batches))
                start += rows
        self._leftovers.pop(None, None)

    def reuse(self, checksum: str | None) -> bool:
        """Append a batch's rows if they were left, and tell whether they were."""
        if not self._trusts_leftovers or (leftover := self._leftovers.get(checksum)) is None:
            return False
        self._append(checksum, self._read(leftover), leftover.ends_file)  # The same file results, not a second one.
        return True

    def append(self, checksum: str | None, rows: Tensor) -> None:
        """Append rows that were computed. If they were also left, that shows whether the loss is still the same."""
        rows = rows.cpu()
        if (leftover := self._leftovers.get(checksum)) and rows.any():
            left = self._read(leftover)
            is_like = (left.shape, left.dtype) == (rows.shape, rows.dtype)
            self._trusts_leftovers = is_like and bool((left - rows).norm() <= _SAME * rows.norm())
            if self.reuse(checksum):
                return
            self._leftovers.clear()
        self._append(checksum, rows, ends_file=False)

    def flush(self) -> None:
        if self._rows:
            rows = torch.cat(self._rows)
            self.shards.append((self._folder.save_shard(self._after, rows, self._batches), len(rows)))
        self._rows, self._batches, self._bytes, self._since = [], [], 0, time.monotonic()

    def _read(self, leftover: _Leftover) -> Tensor:
        return self._folder.load(leftover.file)["rows"][leftover.rows].clone()

    def _append(self, checksum: str | None, rows: Tensor, ends_file: bool) -> None:
        self._rows.append(rows)
        self._batches.append((checksum, len(rows)))
        self._bytes += rows.nbytes
        if ends_file or self._bytes >= SHARD_BYTES or time.monotonic() - self._since >= SHARD_SECONDS:
            self.flush()
