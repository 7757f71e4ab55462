"""Kronecker factors. The inputs' factor A is a mean, and any other is a sum."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from curvext._curvature.sources import Gradient
from curvext._datasets.merging import Adder, Merger, Parameters
from curvext._engine.run import Run
from curvext._errors import UnsupportedError
from curvext._ranks import Group, gather, sum_over_ranks
from curvext._reductions.factors import FactorList

if TYPE_CHECKING:
    from curvext.extensions._kronecker import KroneckerFactors


class _Structure(NamedTuple):
    """How the factors of a parameter are laid out."""

    shapes: list[list[int]]
    input_factor: int | None
    reached: bool


@dataclass
class _Sums:
    """The running factors of a parameter."""

    factors: list[Tensor]
    count: float = 0.0  # What A is to be divided by.


class FactorSum(Merger):
    """Merges factors. `reached` names the parameters that any batch has reached, once `finish` has run."""

    extension: "KroneckerFactors"

    def __init__(self, extension: "KroneckerFactors", parameters: Parameters, group: Group) -> None:
        super().__init__(extension, parameters, group)
        self._degree = extension._degree
        self._samples = 0
        self._layouts: dict[str, _Structure] = {}
        self._sums: dict[str, _Sums] = {}
        self.reached: set[str] = set()

    def request(self, run: Run, weight: float) -> Adder:
        self._samples += run.n
        # Inputs count also where all labels are ignored. The loss then has no curvature to bring them, but a gradient.
        read = self.extension._request(run) if weight else self.extension._factors_of(Gradient(), run)
        return lambda name, index: self._add(name, read(index), weight)

    def _add(self, name: str, factors: FactorList, weight: float) -> None:
        self._agree(name, _Structure([list(factor.shape) for factor in factors], factors.input_factor, factors.reached))
        if not factors.reached:
            return
        sums = self._sums[name] = self._sums.get(name) or self._empty(name)
        for position, (total, factor) in enumerate(zip(sums.factors, factors)):
            if position == factors.input_factor:
                total.add_(factor, alpha=factors.weight)
                sums.count += factors.weight
            elif weight:
                total.add_(factor, alpha=weight**self._degree)

    def _empty(self, name: str) -> _Sums:
        return _Sums([self.zeros(name, shape) for shape in self._layouts[name].shapes])

    def _agree(self, name: str, layout: _Structure) -> None:
        """Note a layout. That of an unreached parameter is a guess, which any real one replaces."""
        known = self._layouts.get(name)
        if known is None or not known.reached:
            self._layouts[name] = layout
        elif layout.reached and layout != known:
            raise UnsupportedError(
                f"The Kronecker factors of {name} are laid out differently from batch to batch, as {known.shapes} and "
                f"as {layout.shapes}, because the model uses it in different ways. Freeze it, or take a diagonal."
            )

    def finish(self, divisor: float) -> dict[str, list[Tensor]]:
        own = self._samples, {name: sums.count for name, sums in self._sums.items()}, dict(self._layouts)
        samples, counts, layouts = zip(*gather(own, self.group))
        for name, layout in (item for rank in layouts for item in rank.items()):
            self._agree(name, layout)
        self.reached = {name for name, layout in self._layouts.items() if layout.reached}
        results = {}
        for name in filter(self._layouts.__contains__, self.parameters):
            results[name] = (self._sums.get(name) or self._empty(name)).factors
            # "backpack" divides by all samples, also those of batches that passed the layer by.
            count = sum(samples if self.extension.approx == "backpack" else (rank.get(name, 0) for rank in counts))
            for position, total in enumerate(results[name] if name in self.reached else ()):
                is_input = position == self._layouts[name].input_factor
                sum_over_ranks(total, self.group).div_((count or 1) if is_input else divisor**self._degree)
        return results
