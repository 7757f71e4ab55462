"""Kronecker factors. The inputs' factor A is a mean, and any other is a sum."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.ranks import Group, gather, sum_over_ranks
from curvext._engine.curvature.sources import GRADIENT
from curvext._engine.forms.reductions.factors import FactorList
from curvext._engine.run.merging import Adder, Merger, Parameters
from curvext._engine.run.run import Run


class _Structure(NamedTuple):
    """How the factors of a parameter are laid out."""

    shapes: list[list[int]]
    input_factor: int | None
    weight_scales: bool
    reached: bool


@dataclass
class _Sums:
    """The running factors of a parameter."""

    factors: list[Tensor]
    count: float | Tensor = 0.0  # What A is to be divided by.


class FactorSum(Merger):
    """Merges factors. `reached` names the parameters that any batch has reached, once `finish` has run."""

    def __init__(self, extension: Any, parameters: Parameters, group: Group) -> None:
        super().__init__(extension, parameters, group)
        self._degree = 2 * self.extension._degree_of_values
        self._samples = 0
        self._layouts: dict[str, _Structure] = {}
        self._sums: dict[str, _Sums] = {}
        self.reached: set[str] = set()

    def request(self, run: Run, weight: float) -> Adder:
        self._samples += run.n
        # Inputs count also where all labels are ignored. The loss then has no curvature to bring them, but a gradient.
        read = self.extension._states(run, 1.0) if weight else self.extension._factors_of(GRADIENT, run)
        return lambda name, index: self._add(name, read(index), weight)

    def _add(self, name: str, factors: FactorList, weight: float) -> None:
        self._agree(
            name,
            _Structure(
                [list(factor.shape) for factor in factors], factors.input_factor, factors.weight_scales, factors.reached
            ),
        )
        if not factors.reached:
            return
        sums = self._sums[name] = self._sums.get(name) or self._empty(name)
        for position, (total, factor) in enumerate(zip(sums.factors, factors)):
            if position == factors.input_factor:
                count = factors.weight * (weight**self._degree if factors.weight_scales else 1)
                if weight or not factors.weight_scales:
                    total.add_(factor * count)
                    sums.count = sums.count + count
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
        samples, layouts = zip(*gather((self._samples, dict(self._layouts)), self.group))
        for name, layout in (item for rank in layouts for item in rank.items()):
            self._agree(name, layout)
        self.reached = {name for name, layout in self._layouts.items() if layout.reached}
        results = {}
        for name in filter(self._layouts.__contains__, self.parameters):
            sums, layout = self._sums.get(name) or self._empty(name), self._layouts[name]
            results[name] = sums.factors
            if name in self.reached:
                for position, total in enumerate(sums.factors):
                    sum_over_ranks(total, self.group)
                    total.div_(
                        self._count(sums, layout, sum(samples))
                        if position == layout.input_factor
                        else divisor**self._degree
                    )
        return {name: self.extension._finished(factors, partial(str, name)) for name, factors in results.items()}

    def _count(self, sums: _Sums, layout: _Structure, samples: int) -> float | Tensor:
        if self.extension.approx == "backpack" and not layout.weight_scales:
            return samples or 1  # Also those of batches that passed the layer by.
        if self.group is None and not isinstance(sums.count, Tensor):
            return sums.count or 1
        count = sum_over_ranks(sums.factors[0].new_zeros(()) + sums.count, self.group)
        return count.where(count != 0, 1)
