"""Statistics in the shape of the parameter."""

from torch import Tensor

from curvext._data.ranks import Group, gather, sum_over_ranks
from curvext._engine.publisher import Reader
from curvext._engine.run import Extension, Run
from curvext._engine.sources import Gradient
from curvext._forms.reductions import Total
from curvext._merging.base import Adder, Merger, Parameters
from curvext.extensions import ClippedGrad


class Sum(Merger):
    """A sum over samples, which grows with the `degree`-th power of a factor on the loss."""

    def __init__(self, extension: Extension, parameters: Parameters, group: Group, degree: int = 1) -> None:
        super().__init__(extension, parameters, group)
        self._degree = degree
        self._totals = {name: self.zeros(name) for name in parameters}

    def request(self, run: Run, weight: float) -> Adder | None:
        if not weight:
            return None
        read = self._reader(run, weight)

        def add(name: str, index: int) -> None:
            self._totals[name].add_(read(index), alpha=weight**self._degree)

        return add

    def _reader(self, run: Run, weight: float) -> Reader:
        return self.extension._request(run)

    def finish(self, divisor: float) -> dict[str, Tensor]:
        scale = divisor**-self._degree
        return {name: sum_over_ranks(total, self.group).mul_(scale) for name, total in self._totals.items()}


class ClippedSum(Sum):
    """Which gradients are clipped depends on the divisor. The first guess, 1, is right for a summed loss."""

    extension: ClippedGrad

    def __init__(self, extension: Extension, parameters: Parameters, group: Group, divisor: float = 1.0) -> None:
        super().__init__(extension, parameters, group)
        self._divisor = divisor

    def _reader(self, run: Run, weight: float) -> Reader:
        return ClippedGrad(self.extension.max_norm * self._divisor / weight)._request(run)

    def second_try(self, divisor: float) -> Merger | None:
        return None if divisor == self._divisor else ClippedSum(self.extension, self.parameters, self.group, divisor)


class Deviations(Merger):
    """The variance, from means and squared deviations (Chan, Golub and LeVeque), so that nothing cancels."""

    def __init__(self, extension: Extension, parameters: Parameters, group: Group) -> None:
        super().__init__(extension, parameters, group)
        self._samples = self._uncounted = 0
        self._moments = {name: (self.zeros(name), self.zeros(name)) for name in parameters}

    def request(self, run: Run, weight: float) -> Adder | None:
        if not weight or not run.n:
            self._uncounted += run.n
            return None
        variance, total = self.extension._request(run), run.need(Gradient(), Total)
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
