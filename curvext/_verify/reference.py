"""Values from autograd's own engine, by definition and without any rule."""

from collections.abc import Iterable
from functools import cache, cached_property

import torch
from torch import Tensor

from curvext._curvature.hessian import Curvature
from curvext._curvature.jacobian import Jacobian, pull_back
from curvext._curvature.objective import Objective
from curvext._curvature.root import Columns
from curvext._curvature.sources import SampledRoot
from curvext._sweep.second_order import differentiable_gradients, require_twice_differentiable


class Reference:
    """Gradients are computed whole. Curvature costs passes for each entry, so it is computed at a few."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.plan, self.graph = objective, objective.plan, objective.graph
        self.jacobian = Jacobian(self.graph, self.plan.cut.predictions, self.graph.parameters)
        with torch.no_grad():
            self.gradient = objective.gradient()
        self.ggn, self.hessian = cache(self._ggn), cache(self._hessian)
        self._ids = {edge: self.plan.layout.owners[edge].tensor(g.device) for edge, g in self.gradient.items()}

    def _own(self, columns: Columns, sample: int) -> Columns:
        return {edge: column * (self._ids[edge] == sample) for edge, column in columns.items()}

    def _dots(self, left: Columns, right: Columns) -> Tensor:
        """Return the inner products within each sample, `[V, N]`."""
        total = torch.zeros(1, self.plan.n, dtype=torch.float64)
        for edge in left.keys() & right.keys():
            products = (left[edge] * right[edge]).cpu().double()
            ids = self._ids[edge].cpu().expand(edge.shape).flatten() + 1  # Nobody is 0.
            sums = products.new_zeros(len(products), self.plan.n + 1).index_add_(1, ids, products.flatten(1))
            total = total + sums[:, 1:]
        return total

    @cached_property
    def gradients(self) -> list[Tensor]:
        """For each parameter, `[N, *p]`: one backward pass per sample."""
        rows = [self.jacobian.transposed_times(self._own(self.gradient, n)) for n in range(self.plan.n)]
        return [torch.stack(column) for column in zip(*rows)]

    def rows(self, index: int) -> Tensor:
        return self.gradients[index].reshape(self.plan.n, -1)

    @cached_property
    def norms(self) -> Tensor:
        """`[N]`, over all parameters."""
        return torch.cat([self.rows(index).cpu().double() for index in range(len(self.gradients))], 1).norm(dim=1)

    def entries(self, values: Tensor, index: int) -> Tensor:
        """Read `[..., *p]` at the units."""
        units = self.units[index]
        leading = values.shape[: values.ndim - units.ndim + 1]
        return values.reshape(*leading, -1)[..., units.reshape(len(units), -1).argmax(1)]

    @cached_property
    def units(self) -> list[Tensor]:
        """For each parameter, unit vectors `[2, *p]`: at its largest gradient, and at a random entry."""
        generator, found = torch.Generator().manual_seed(0), []
        for slope in self.jacobian.transposed_times(self.gradient):
            entries = [int(slope.abs().argmax()), int(torch.randint(slope.numel(), (), generator=generator))]
            units = slope.new_zeros(2, slope.numel())
            units[[0, 1], entries] = 1
            found.append(units.view(2, *slope.shape))
        return found

    def _tangents(self, index: int) -> Iterable[Columns]:
        require_twice_differentiable(self.graph, (op for op in self.plan.cut.model if op.reach))
        return (self.jacobian.times([unit], slice(index, index + 1)) for unit in self.units[index])

    def _ggn(self, draws: int | None = None) -> list[Tensor]:
        """For each parameter, `[N, 2]`: the diagonal of each sample's Gauss-Newton matrix at the units."""
        if draws is not None:
            return self._sampled_ggn(draws)
        cut = self.plan.cut
        hessian = Curvature(self.graph, cut.steps, self.objective.seeds, cut.predictions)
        return [torch.cat([self._dots(t, hessian @ t) for t in self._tangents(i)]).T for i in range(len(self.units))]

    def _sampled_ggn(self, count: int) -> list[Tensor]:
        """As `ggn`, from the columns that the generator gives next."""
        with torch.no_grad():
            sweeps = list(SampledRoot(count).sweeps(self.objective))

        def estimate(tangent: Columns) -> Tensor:
            zeros = torch.zeros(self.plan.n, dtype=torch.float64)
            return sum((place.sign * self._dots(s, tangent).square().sum(0) for s, place in sweeps), zeros)

        return [torch.stack([estimate(t) for t in self._tangents(i)], 1) for i in range(len(self.units))]

    def _hessian(self, per_sample: bool) -> list[Tensor]:
        """As `ggn`, for the Hessian. Summed over the samples it has one row, and takes N times fewer passes."""
        parts = [self._own(self.gradient, n) for n in range(self.plan.n)] if per_sample else [self.gradient]
        residuals = zip(*map(self._residual, parts))
        return [(g if per_sample else g.sum(0)) + torch.stack(rows) for g, rows in zip(self.ggn(), residuals)]

    def _residual(self, gradient: Columns) -> Iterable[Tensor]:
        parameters, outputs = self.graph.parameters, [self.graph.for_autograd(edge) for edge in gradient]
        slopes = differentiable_gradients(self.graph, outputs, parameters, [g[0] for g in gradient.values()])
        for slope, p, units in zip(slopes, parameters, self.units):
            rows = [pull_back(self.graph, [slope], [p], [unit])[0] for unit in units]
            yield (torch.stack(rows) * units).reshape(2, -1).sum(1).cpu().double()
