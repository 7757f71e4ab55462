"""Values from autograd's own engine on the graph of one batch, by definition and without any rule."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from curvext._engine import (
    GRADIENT,
    Columns,
    ExactRoot,
    JacobianProducts,
    LocalHessian,
    Objective,
    Source,
    differentiable_gradients,
    pull_back,
    require_twice_differentiable,
)
from curvext.checks._alone import Alone


class Reference:
    """Gradients are computed whole. Curvature costs passes for each entry, so it is computed at a few.

    Where the model can be run on each sample alone, `alone` supplies the values. The batch's graph, whose layout is
    the engine's, then only adds what random columns make of them.
    """

    def __init__(self, objective: Objective, alone: Alone | None) -> None:
        self.objective, self.plan, self.graph, self.alone = objective, objective.plan, objective.graph, alone
        self.parameters, self.names = self.graph.parameters, self.graph.names
        self._jacobian = JacobianProducts(self.graph, self.plan.cut.predictions, self.parameters)
        with torch.no_grad():
            self._gradient = objective.gradient()
        self._ids = {edge: self.plan.layout.owners[edge].tensor(edge.op.device) for edge in self.plan.cut.predictions}
        self.hessian: Callable[[bool], list[Tensor]] = cache(self._hessian)
        self.begin()

    def begin(self) -> None:
        """Forget the random columns, since each extension draws its own."""
        self.ggn: Callable[[Source], list[Tensor]] = cache(self._ggn)
        self.values: Callable[[Source], list[Tensor]] = cache(self._values)

    def _by_sample(self, columns: Columns) -> list[Tensor]:
        """For each parameter, `[N, *p]`: one backward pass per sample."""
        parts = (
            {edge: column * (self._ids[edge] == n) for edge, column in columns.items()} for n in range(self.plan.n)
        )
        return [torch.stack(column) for column in zip(*map(self._jacobian.transposed_times, parts))]

    @cached_property
    def gradients(self) -> list[Tensor]:
        return self.alone.gradients if self.alone else self._by_sample(self._gradient)

    def _values(self, source: Source) -> list[Tensor]:
        """For each parameter, `[V, N, *p]`: all that a source gives."""
        if source == GRADIENT:
            return [gradients[None] for gradients in self.gradients]
        with torch.no_grad():
            sweeps = [columns for columns, _ in source.sweeps(self.objective)]
        singles = (
            {e: c[v, None] for e, c in columns.items()}
            for columns in sweeps
            for v in range(len(next(iter(columns.values()))))
        )
        return [torch.stack(rows) for rows in zip(*map(self._by_sample, singles))] or [
            0 * g[None] for g in self.gradients
        ]

    def rows(self, index: int) -> Tensor:
        return self.gradients[index].reshape(len(self.gradients[index]), -1)

    @cached_property
    def norms(self) -> Tensor:
        """`[N]`, over all parameters."""
        return torch.cat([self.rows(index).cpu().double() for index in range(len(self.gradients))], 1).norm(dim=1)

    @cached_property
    def units(self) -> list[Tensor]:
        """For each parameter, unit vectors `[2, *p]`: at its largest gradient, and at a random entry."""
        generator, found = torch.Generator("cpu").manual_seed(0), []
        for slope in (gradients.abs().sum(0) for gradients in self.gradients):
            entries = [int(slope.argmax()), int(torch.randint(slope.numel(), (), generator=generator, device="cpu"))]
            units = slope.new_zeros(2, slope.numel())
            units[[0, 1], entries] = 1
            found.append(units.view(2, *slope.shape))
        return found

    def entries(self, values: Tensor, index: int) -> Tensor:
        """Read `[..., *p]` at the units."""
        units = self.units[index]
        leading = values.shape[: values.ndim - units.ndim + 1]
        return values.reshape(*leading, -1)[..., units.reshape(len(units), -1).argmax(1)]

    def _ggn(self, source: Source) -> list[Tensor]:
        """For each parameter, `[N, 2]`: the diagonal of each sample's Gauss-Newton matrix at the units."""
        if source == ExactRoot():
            return self.alone.ggn(self.units) if self.alone else self._exact_ggn
        with torch.no_grad():
            sweeps = list(source.sweeps(self.objective))
        sampled: list[Tensor | float] = [0.0] * len(self.parameters)
        for columns, place in sweeps:
            if self._has_tangents:
                squares = [
                    torch.stack([self._dots(columns, t).square().sum(0) for t in each], 1) for each in self._tangents
                ]
            else:
                singles = (
                    {e: c[v, None] for e, c in columns.items()} for v in range(len(next(iter(columns.values()))))
                )
                found = [
                    [self.entries(g, i).cpu().double() for i, g in enumerate(self._by_sample(one))] for one in singles
                ]
                squares = [torch.stack(rows).square().sum(0) for rows in zip(*found)]
            sampled = [total + place.sign * part for total, part in zip(sampled, squares)]
        zeros = torch.zeros(self.plan.n, 2, dtype=torch.float64, device="cpu")
        if not self.alone or not self._has_tangents or len(self.gradients[0]) != self.plan.n:
            return [zeros + part for part in sampled]
        # Whatever is wrong with the batch's exact values is wrong with their estimate too.
        return [zeros + part + true - own for part, true, own in zip(sampled, self.ggn(ExactRoot()), self._exact_ggn)]

    @cached_property
    def _has_tangents(self) -> bool:
        return not self.graph.description.foreign

    @cached_property
    def _tangents(self) -> list[list[Columns]]:
        require_twice_differentiable(self.graph, (op for op in self.plan.cut.model if op.reach))
        return [[self._jacobian.times([unit], slice(i, i + 1)) for unit in units] for i, units in enumerate(self.units)]

    @cached_property
    def _exact_ggn(self) -> list[Tensor]:
        hessian = LocalHessian(self.graph, self.plan.cut.steps, self.objective.seeds, self.plan.cut.predictions)
        return [torch.cat([self._dots(t, hessian @ t) for t in each]).T for each in self._tangents]

    def _dots(self, left: Columns, right: Columns) -> Tensor:
        """Return the inner products within each sample, `[V, N]`."""
        total = torch.zeros(1, self.plan.n, dtype=torch.float64, device="cpu")
        for edge in left.keys() & right.keys():
            products = (left[edge] * right[edge]).cpu().double()
            ids = self._ids[edge].cpu().expand(edge.shape).flatten() + 1  # Nobody is 0.
            sums = products.new_zeros(len(products), self.plan.n + 1).index_add_(
                1, ids, products.reshape(len(products), -1)
            )
            total = total + sums[:, 1:]
        return total

    def _hessian(self, per_sample: bool) -> list[Tensor]:
        """As `ggn`, for the Hessian. Summed over the samples it has one row."""
        if self.alone:
            return [rows if per_sample else rows.sum(0, keepdim=True) for rows in self.alone.hessian(self.units)]
        own = [{e: g * (self._ids[e] == n) for e, g in self._gradient.items()} for n in range(self.plan.n)]
        residuals = zip(*map(self._residual, own if per_sample else [self._gradient]))
        return [(g if per_sample else g.sum(0)) + torch.stack(rows) for g, rows in zip(self._exact_ggn, residuals)]

    def _residual(self, gradient: Columns) -> Iterable[Tensor]:
        outputs: Sequence = [self.graph.for_autograd(edge) for edge in gradient]
        slopes = differentiable_gradients(self.graph, outputs, self.parameters, [g[0] for g in gradient.values()])
        for slope, p, units in zip(slopes, self.parameters, self.units):
            rows = [pull_back(self.graph, [slope], [p], [unit])[0] for unit in units]
            yield (torch.stack(rows) * units).reshape(2, -1).sum(1).cpu().double()
