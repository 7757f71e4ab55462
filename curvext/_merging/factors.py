"""Kronecker factors. The inputs' factor A is a mean, and any other is a sum."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from curvext._data.ranks import Group, gather, sum_over_ranks
from curvext._engine.run import Run
from curvext._errors import UnsupportedError
from curvext._forms.factors import FactorList
from curvext._merging.base import Adder, Merger, Parameters
from curvext.extensions import EmpiricalKFAC
from curvext.extensions._kronecker import _Kronecker


class _Layout(NamedTuple):
    shapes: list[list[int]]
    input_factor: int | None
    reached: bool


@dataclass
class _Sums:
    factors: list[Tensor]
    count: float = 0.0  # What A is to be divided by.


class FactorSum(Merger):
    """`reached` names the parameters that any batch has reached, once `finish` has run."""

    extension: _Kronecker

    def __init__(self, extension: _Kronecker, parameters: Parameters, group: Group) -> None:
        super().__init__(extension, parameters, group)
        self._degree = 2 if isinstance(extension, EmpiricalKFAC) else 1
        self._samples = 0
        self._layouts: dict[str, _Layout] = {}
        self._sums: dict[str, _Sums] = {}
        self.reached: set[str] = set()

    def request(self, run: Run, weight: float) -> Adder:
        self._samples += run.n
        # Inputs count also where all labels are ignored. The loss then has no curvature to bring them, but a gradient.
        by_gradient = EmpiricalKFAC(approx=self.extension.approx, max_dim=self.extension.max_dim)
        read = (self.extension if weight else by_gradient)._request(run)
        return lambda name, index: self._add(name, read(index), weight)

    def _add(self, name: str, factors: FactorList, weight: float) -> None:
        self._agree(name, _Layout([list(factor.shape) for factor in factors], factors.input_factor, factors.reached))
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

    def _agree(self, name: str, layout: _Layout) -> None:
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
