"""The rows of an index: all parameters' projected gradients, side by side."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from curvext._engine import Adder, Block, Convolution, Merger, Outers, Parameters, Run
from curvext.extensions import ProjectedGrad


class _Renamed(ProjectedGrad):
    """Projects each parameter as it did under the name that it was indexed by."""

    def __init__(self, dim: int, seed: int, names: Mapping[Tensor, str]) -> None:
        super().__init__(dim, seed)
        self._names = names

    def reduce(self, block: Block) -> Tensor:
        return super().reduce(replace(block, name=self._names[block.parameter]))

    def reduce_outers(self, outers: Outers) -> Tensor | None:
        return super().reduce_outers(replace(outers, name=self._names[outers.parameter]))

    def reduce_lookups(self, outers: Outers) -> Tensor | None:
        return super().reduce_lookups(replace(outers, name=self._names[outers.parameter]))

    def _reduce_convolution(self, form: Convolution, parameter: Tensor, name: str) -> Tensor | None:
        return super()._reduce_convolution(form, parameter, self._names[parameter])


class Projections(Merger):
    """Keeps each batch's `[n, K]` until they are taken. `parameters` go by the names that they were indexed by.

    Attributes:
        widths: Each parameter's number of columns, once rows were taken.
    """

    def __init__(self, parameters: Parameters, dim: int, seed: int) -> None:
        super().__init__(_Renamed(dim, seed, {p: name for name, p in parameters.items()}), parameters, None)
        self.widths: list[int] = []
        self._batches: list[tuple[float, dict[str, Tensor]]] = []

    def request(self, run: Run, weight: float) -> Adder | None:
        run.plan.require_common_samples("An influence score")
        read = self.extension._states(run, float(bool(weight)))  # type: ignore[attr-defined]
        parts = dict.fromkeys(self.parameters, torch.empty(0))  # They arrive in another order.
        self._batches.append((weight, parts))
        return lambda name, index: parts.update({name: read(index)})

    def take(self) -> Tensor | None:
        """Return the rows of the summed loss, for the batches since the last call."""
        rows = []
        for weight, by_name in self._batches:
            parts = list(by_name.values())
            rows.append(torch.cat([part.to(parts[0].device) for part in parts], 1).mul_(weight))
            self.widths = [part.shape[1] for part in parts]
        self._batches = []
        return torch.cat(rows) if rows else None
