"""Statistics in the shape of the parameter."""

from torch import Tensor

from curvext._engine.base.ranks import Group, sum_over_ranks
from curvext._engine.drivers.datasets.merging import Adder, Merger, Parameters
from curvext._engine.run.quantity import Quantity, Reader
from curvext._engine.run.run import Run
from curvext._engine.run.sharded import Scattered


class Sum(Merger):
    """A sum over samples, which grows with the `degree`-th power of a factor on the loss."""

    def __init__(self, extension: Quantity, parameters: Parameters, group: Group, degree: int = 1) -> None:
        super().__init__(extension, parameters, group)
        self._degree = degree
        self._totals: dict[str, Tensor] = {}

    def request(self, run: Run, weight: float) -> Adder | None:
        if not weight:
            return None
        read = self._reader(run, weight)
        if isinstance(read, Scattered):
            read.key, read.factor = self.key, weight**self._degree
            return None

        def add(name: str, index: int) -> None:
            if self.lockstep:
                self.lockstep.add(self.key, self.parameters[name], read(index) * weight**self._degree)
            else:
                self._own(name).add_(read(index), alpha=weight**self._degree)

        return add

    def _own(self, name: str) -> Tensor:
        if name not in self._totals:
            self._totals[name] = self.zeros(name)
        return self._totals[name]

    def _reader(self, run: Run, weight: float) -> Reader:
        return self.extension._request(run)

    def finish(self, divisor: float) -> dict[str, Tensor]:
        scale = divisor**-self._degree
        if self.lockstep:
            return {name: self.lockstep.take(self.key, p).mul_(scale) for name, p in self.parameters.items()}
        return {name: sum_over_ranks(self._own(name), self.group).mul_(scale) for name in self.parameters}
