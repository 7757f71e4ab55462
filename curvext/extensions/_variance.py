"""The variance of the per-sample gradients."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from curvext._engine.base.ranks import Group, gather, sum_over_ranks
from curvext._engine.base.torch.sharding import is_distributed
from curvext._engine.curvature.sources import GRADIENT
from curvext._engine.drivers.datasets.merging import Adder, Merger, Parameters
from curvext._engine.forms.reductions.statistics import Total
from curvext._engine.forms.reductions.variance import Powers, VarianceReduction
from curvext._engine.run.run import Run
from curvext._engine.run.sharded import Scattered
from curvext.extensions._base import Comparison, Extension
from curvext.extensions._gradients import Statistic

if TYPE_CHECKING:
    from curvext.checks._reference import Reference


class Variance(Statistic):
    """`variance`, `p`: Σₙ (gₙ − ḡ)² / N, elementwise, with ḡ the mean of the gₙ. It is never negative."""

    savefield, _reduction = "variance", VarianceReduction
    _merges_ranks = True

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return (_Moments if any(map(is_distributed, parameters.values())) else _Deviations)(self, parameters, group)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        return result, reference.gradients[index].var(0, correction=0)


class _Deviations(Merger):
    """The variance, from means and squared deviations (Chan, Golub and LeVeque), so that nothing cancels."""

    def __init__(self, extension: Extension, parameters: Parameters, group: Group) -> None:
        super().__init__(extension, parameters, group)
        self._samples = self._uncounted = 0
        self._moments = {name: (self.zeros(name), self.zeros(name)) for name in parameters}

    def request(self, run: Run, weight: float) -> Adder | None:
        if not weight or not run.n:
            self._uncounted += run.n
            return None
        variance, total = self.extension._request(run), run.need(GRADIENT, Total)
        before, n = self._samples, run.n
        self._samples += n

        def add(name: str, index: int) -> None:
            mean, deviations = self._moments[name]
            shift = total(index) * (weight / n) - mean
            mean.add_(shift, alpha=n / (before + n))
            deviations.add_(variance(index), alpha=n * weight**2)
            deviations.addcmul_(shift, shift, value=before * n / (before + n))

        return add

    def finish(self, divisor: float) -> dict[str, Tensor]:
        samples = sum(gather(self._samples + self._uncounted, self.group))
        for mean, deviations in self._moments.values():
            overall = sum_over_ranks(mean * (self._samples / samples), self.group)
            deviations.add_((mean - overall).square(), alpha=self._samples)
            deviations.add_(overall.square(), alpha=self._uncounted)  # Their gradients are zero.
            sum_over_ranks(deviations, self.group).div_(samples * divisor**2)
        return {name: deviations for name, (_, deviations) in self._moments.items()}


class _Moments(Merger):
    """The variance for a sharded model. No rank has the mean, so it comes from two sums in float64."""

    _samples = 0

    def request(self, run: Run, weight: float) -> None:
        run.plan.require_common_samples(type(self.extension).__name__)
        self._samples += run.n
        for exponent in (1, 2):
            if weight and isinstance(total := run.need(GRADIENT, Powers, exponent), Scattered):
                total.key, total.factor = (self.key, exponent), weight**exponent

    def finish(self, divisor: float) -> dict[str, Tensor]:
        assert self.lockstep is not None
        samples, results = max(sum(gather(self._samples, self.group)), 1), {}
        for name, parameter in self.parameters.items():
            mean, mean_square = (self.lockstep.take((self.key, k), parameter) / samples for k in (1, 2))
            variance = (mean_square - mean.square()).clamp(min=0) / divisor**2
            results[name] = variance.to(torch.promote_types(parameter.dtype, torch.float32))
        return results
