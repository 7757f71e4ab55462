"""Results with an axis of samples, joined in the order of the batches and then of the ranks."""

from collections.abc import Sequence
from copy import copy

from torch import Tensor

from curvext._engine.base.arguments import chosen_samples
from curvext._engine.base.ranks import Group, gather, sum_over_ranks
from curvext._engine.drivers.datasets.merging import Adder, Merger, Parameters
from curvext._engine.run.quantity import Quantity
from curvext._engine.run.run import Run


class Concatenation(Merger):
    """Its results are `[N, ...]`, or have columns along `column_axis`, 0 or 1. `degree` is as for `Sum`.

    `subsampling` counts over the whole data set. Negative indices and those of other ranks have a meaning only once
    the samples are counted, so they take a second pass.
    """

    def __init__(
        self,
        extension: Quantity,
        parameters: Parameters,
        group: Group,
        degree: float = 1,
        column_axis: int | None = None,
    ) -> None:
        super().__init__(extension, parameters, group)
        self._degree, self._column_axis = degree, column_axis
        self._wanted: Sequence[int] | None = getattr(extension, "subsampling", None)
        self._samples = 0
        # Each batch's `[V, n, ...]`, with the places of its samples in the result.
        self._pieces: dict[str, list[tuple[Sequence[int], Tensor]]] = {name: [] for name in parameters}

    def request(self, run: Run, weight: float) -> Adder | None:
        span = range(self._samples, self._samples + run.n)
        self._samples = span.stop
        places: Sequence[int] = span
        extension = copy(self.extension)
        if self._wanted is not None:
            places = [place for place, sample in enumerate(self._wanted) if sample in span]
            vars(extension)["subsampling"] = [self._wanted[place] - span.start for place in places]
        if (self._degree and not weight) or (
            not places and all(self._pieces.values())
        ):  # One empty piece tells the shape.
            return None
        read = extension._request(run)

        def add(name: str, index: int) -> None:
            piece = read(index) * weight**self._degree
            self._pieces[name].append(
                (places, piece[None] if self._column_axis is None else piece.transpose(0, self._column_axis))
            )

        return add

    def second_try(self, divisor: float) -> Merger | None:
        if self._wanted is None:
            return None
        first, samples = self._extent()
        chosen = chosen_samples(list(self._wanted), samples) or ()
        if self.group is None and list(chosen) == self._wanted:
            return None
        merger = Concatenation(self.extension, self.parameters, self.group, self._degree, self._column_axis)
        merger._wanted = [sample - first for sample in chosen]
        return merger

    def finish(self, divisor: float) -> dict[str, Tensor]:
        first, samples = self._extent() if self._wanted is None else (0, len(self._wanted))
        own = {name: {(len(p), samples, *p.shape[2:]) for _, p in pieces} for name, pieces in self._pieces.items()}
        shapes, results = gather(own, self.group), {}
        for name in self.parameters:
            # Longer sequences have more columns, and a root stays one when columns of zeros are added.
            joined = self.zeros(name, max(shape for rank in shapes for shape in rank[name]))
            for places, piece in self._pieces.pop(name):
                joined[: len(piece), [first + place for place in places]] = piece
            sum_over_ranks(joined, self.group).div_(divisor**self._degree)
            results[name] = (
                joined[0] if self._column_axis is None else joined.transpose(0, self._column_axis).contiguous()
            )
        return results

    def _extent(self) -> tuple[int, int]:
        """Return the number of this rank's first sample, and how many all ranks have."""
        counts = gather(self._samples, self.group)
        return sum(counts[: self.group.rank()]) if self.group else 0, sum(counts)
