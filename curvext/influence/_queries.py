"""The directions (K + damping·I)⁻¹g of the queries, one group at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from sys import maxsize
from typing import Any

import torch
from torch import Tensor

from curvext._engine import GRADIENT, Adder, Group, Merger, Run, Stack, available_bytes, gather, positive_integer
from curvext.influence._batches import Batches
from curvext.kronecker._inverse import Inverse
from curvext.kronecker._rotation import Rotation

_SHARE = 1 / 3  # Of the free memory. Joining the batches may take as much again, and the passes need the rest.


class Queries(Merger):
    """Both the batches of a group and their merger: it yields batches until it has met a query too many.

    Attributes:
        count: How many queries have been taken, in all groups.
    """

    def __init__(self, batches: Batches, inverse: Inverse, most: int | None, group: Group) -> None:
        super().__init__(None, inverse.parameters, group)
        self._most = min(gather(_fitting(inverse) if most is None else positive_integer("max_queries", most), group))
        batches.is_checked = group is not None
        self._batches, self._items, self._inverse = batches, iter(batches), inverse
        self.count, self.are_done, self._is_full = 0, False, False
        self._unfinished: list[Any] = []  # The batch that the last group ended in.
        self._taken = 0  # Of the current batch's samples.
        self._places: list[int] = []
        self._pieces: dict[Tensor, list[Tensor]] = defaultdict(list)

    def __iter__(self) -> Iterator[Any]:
        for item in chain(self._unfinished, self._items):
            self._is_full = False
            yield item
            if self._is_full:
                self._unfinished = [item]
                return
            self._taken = 0
        self.are_done = True

    def request(self, run: Run, weight: float) -> Adder | None:
        run.plan.require_common_samples("An influence score")
        if not weight:  # Their scores are zero.
            self.count += run.n
            return None
        samples = range(self._taken, min(run.n, self._taken + self._most - len(self._places)))
        self._places += range(self.count, self.count + len(samples))
        self.count, self._taken, self._is_full = self.count + len(samples), samples.stop, samples.stop < run.n
        if not samples:
            return None
        chosen = None if len(samples) == run.n else tuple(samples)
        rotation = Rotation(run, GRADIENT, self._inverse.scopes, Stack, 1, chosen)

        def add(name: str, index: int) -> None:
            for scope, (rotated,) in rotation.finished(index):
                for parameter, piece in zip(
                    scope.parameters, scope.split(self._inverse.solve_rotated(scope, rotated, weight))
                ):
                    self._pieces[parameter].append(piece)

        return add

    def take(self) -> tuple[list[int], dict[Tensor, Tensor]]:
        """Return the numbers of this group's queries, and `[Q, *p]` for each parameter."""
        self._batches.require_same_on_all_ranks(self.group)
        places, self._places, directions = self._places, [], {}
        while self._pieces:
            parameter, pieces = self._pieces.popitem()
            directions[parameter] = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        return places, directions


def _fitting(inverse: Inverse) -> int:
    sizes: Counter[torch.device] = Counter()
    for parameter in inverse.parameters.values():
        sizes[inverse.device_of(parameter)] += parameter.numel() * max(parameter.itemsize, 4)
    return max(
        1, int(min(maxsize, *(_SHARE * available_bytes(device) / max(size, 1) for device, size in sizes.items())))
    )
