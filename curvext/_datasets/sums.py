"""Statistics in the shape of the parameter."""

from torch import Tensor

from curvext._datasets.merging import Adder, Merger, Parameters
from curvext._engine.quantity import Quantity, Reader
from curvext._engine.run import Run
from curvext._ranks import Group, sum_over_ranks


class Sum(Merger):
    """A sum over samples, which grows with the `degree`-th power of a factor on the loss."""

    def __init__(self, extension: Quantity, parameters: Parameters, group: Group, degree: int = 1) -> None:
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
