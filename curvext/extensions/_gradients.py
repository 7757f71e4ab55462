"""Per-sample gradients and their statistics."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from curvext._engine.base.arguments import chosen_samples, picked, sample_indices
from curvext._engine.base.ranks import Group
from curvext._engine.curvature.sources import GRADIENT
from curvext._engine.drivers.datasets.concatenation import Concatenation
from curvext._engine.drivers.datasets.merging import Merger, Parameters
from curvext._engine.drivers.datasets.sums import Sum
from curvext._engine.forms.reductions.accumulator import Reduction
from curvext._engine.forms.reductions.statistics import Dots, Norms, Squares, Stack
from curvext._engine.run.quantity import Reader
from curvext._engine.run.run import Run
from curvext.extensions._base import Comparison, Extension

if TYPE_CHECKING:
    from curvext.checks._reference import Reference


class BatchGrad(Extension):
    """`grad_batch`, `[N, *p]`: the gradient gₙ of each sample.

    Args:
        subsampling: The samples to keep, in this order, repeats included. They keep the whole batch's
            reduction factor.
    """

    savefield = "grad_batch"
    _cheaper = "BatchL2Grad, Variance, ClippedGrad or BatchDotGrad, subsampling, or an extension_hook that deletes it"

    def __init__(self, subsampling: Iterable[int] | None = None) -> None:
        self.subsampling = sample_indices(subsampling)

    def _request(self, run: Run) -> Reader:
        run.plan.require_common_samples(type(self).__name__)
        stack = run.need(GRADIENT, Stack, 1, chosen_samples(self.subsampling, run.n))
        return lambda index: stack(index).squeeze(0)

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return Concatenation(self, parameters, group)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        return result, picked(reference.gradients[index], self.subsampling)


class Statistic(Extension):
    """One reduction of the gradient."""

    _reduction: type[Reduction]

    def _request(self, run: Run) -> Reader:
        run.plan.require_common_samples(type(self).__name__)
        return run.need(GRADIENT, self._reduction)


class BatchL2Grad(Statistic):
    """`batch_l2`, `[N]`: the squared norm ‖gₙ‖² of each sample's gradient."""

    savefield, _reduction = "batch_l2", Norms

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return Concatenation(self, parameters, group, degree=2)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        return result, reference.rows(index).square().sum(1)


class SumGradSquared(Statistic):
    """`sum_grad_squared`, `p`: Σₙ gₙ², elementwise."""

    savefield, _reduction = "sum_grad_squared", Squares

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return Sum(self, parameters, group, degree=2)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        return result, reference.gradients[index].square().sum(0)


class BatchDotGrad(Statistic):
    """`batch_dot`, `[N, N]`: the inner products gₙ·gₘ."""

    savefield, _reduction = "batch_dot", Dots
    _unmergeable = "it pairs samples of different batches. Accumulate BatchGrad, and multiply those"

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        return result, reference.rows(index) @ reference.rows(index).T
