"""Per-sample gradients and their statistics."""

from collections.abc import Iterable

from curvext._engine.publisher import Reader
from curvext._engine.run import Extension, Run
from curvext._engine.sources import Gradient
from curvext._forms.reductions import Dots, Norms, Spread, Squares, Stack
from curvext._forms.tally import Reduction
from curvext.extensions._options import chosen_samples, sample_indices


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
        stack = run.need(Gradient(), Stack, 1, chosen_samples(self.subsampling, run.n))
        return lambda index: stack(index).squeeze(0)


class _Statistic(Extension):
    _reduction: type[Reduction]

    def _request(self, run: Run) -> Reader:
        run.plan.require_common_samples(type(self).__name__)
        return run.need(Gradient(), self._reduction)


class BatchL2Grad(_Statistic):
    """`batch_l2`, `[N]`: the squared norm ‖gₙ‖² of each sample's gradient."""

    savefield, _reduction = "batch_l2", Norms


class SumGradSquared(_Statistic):
    """`sum_grad_squared`, `p`: Σₙ gₙ², elementwise."""

    savefield, _reduction = "sum_grad_squared", Squares


class Variance(_Statistic):
    """`variance`, `p`: Σₙ (gₙ − ḡ)² / N, elementwise, with ḡ the mean of the gₙ. It is never negative."""

    savefield, _reduction = "variance", Spread


class BatchDotGrad(_Statistic):
    """`batch_dot`, `[N, N]`: the inner products gₙ·gₘ."""

    savefield, _reduction = "batch_dot", Dots
