"""Diagonals and square roots of the Gauss-Newton matrix."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from curvext._engine.base.arguments import chosen_samples, picked, positive_integer, sample_indices
from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.ranks import Group
from curvext._engine.drivers.datasets.concatenation import Concatenation
from curvext._engine.drivers.datasets.merging import Merger, Parameters
from curvext._engine.drivers.datasets.sums import Sum
from curvext._engine.forms.reductions.statistics import SampleSquares, Squares, Stack
from curvext._engine.run.quantity import Reader
from curvext._engine.run.run import Run
from curvext.extensions._base import Comparison, Extension

if TYPE_CHECKING:
    from curvext.checks._reference import Reference


class _Sampled:
    """Takes the number of random columns."""

    def __init__(self, mc_samples: int = 1) -> None:
        self.mc_samples = positive_integer("mc_samples", mc_samples)


class _Diagonal(Extension):
    """Squares, summed over columns and samples."""

    def _request(self, run: Run) -> Reader:
        return run.need(self._source(run), Squares)

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return Sum(self, parameters, group)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        return reference.entries(result, index), reference.ggn(self._columns_from)[index].sum(0)


class DiagGGNExact(_Diagonal):
    """`diag_ggn_exact`, `p`: the diagonal of Σₙ Gₙ. It costs a sweep per prediction that one sample owns."""

    savefield, source = "diag_ggn_exact", "exact_root"


class DiagGGNMC(_Sampled, _Diagonal):
    """`diag_ggn_mc`, `p`: an unbiased estimate of the diagonal of Σₙ Gₙ.

    Args:
        mc_samples: The number of random columns s, with E[ssᵀ] = H, drawn from torch's global generator.
    """

    savefield, source = "diag_ggn_mc", "sampled_root"


class _SampleDiagonals(Extension):
    """Squares, summed over columns."""

    _cheaper = "DiagGGNExact or DiagGGNMC"

    def _request(self, run: Run) -> Reader:
        run.plan.require_common_samples(type(self).__name__)
        return run.need(self._source(run), SampleSquares)

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return Concatenation(self, parameters, group)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        return reference.entries(result, index), reference.ggn(self._columns_from)[index]


class BatchDiagGGNExact(_SampleDiagonals):
    """`diag_ggn_exact_batch`, `[N, *p]`: the diagonal of each Gₙ."""

    savefield, source = "diag_ggn_exact_batch", "exact_root"


class BatchDiagGGNMC(_Sampled, _SampleDiagonals):
    """`diag_ggn_mc_batch`, `[N, *p]`: an unbiased estimate of the diagonal of each Gₙ.

    Args:
        mc_samples: As for `DiagGGNMC`.
    """

    savefield, source = "diag_ggn_mc_batch", "sampled_root"


class _SquareRoot(Extension):
    """The columns themselves."""

    subsampling: list[int] | None

    def _columns(self, run: Run) -> int:
        raise NotImplementedError

    def _request(self, run: Run) -> Reader:
        source, samples = self._source(run), chosen_samples(self.subsampling, run.n)
        if any(width for (_, sign), width in run.objective.widths(self.source == "exact_root").items() if sign < 0):
            raise UnsupportedError(
                "The Hessian of the loss is indefinite at these predictions, so the Gauss-Newton matrix has no real "
                "square root. Use a convex loss, or DiagGGNExact or KFLR, which allow negative curvature."
            )
        return run.need(source, Stack, self._columns(run), samples)

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return Concatenation(self, parameters, group, degree=0.5, column_axis=0)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        expected = picked(reference.ggn(self._columns_from)[index], self.subsampling)
        return reference.entries(result, index).square().sum(0), expected


class SqrtGGNExact(_SquareRoot):
    """`sqrt_ggn_exact`, `[V, N, *p]`: JₙᵀSₙ with SₙSₙᵀ = Hₙ, where V counts the predictions of one sample.

    Joined over all parameters and flattened to a matrix R with V·N rows, RᵀR is the Gauss-Newton matrix.
    Where H has less than full rank, as for cross-entropy, the last columns are zero.

    Args:
        subsampling: As for `BatchGrad`.
    """

    savefield, source = "sqrt_ggn_exact", "exact_root"
    _cheaper = "SqrtGGNMC, DiagGGNMC, subsampling or curvext.operators.GGN"

    def __init__(self, subsampling: Iterable[int] | None = None) -> None:
        self.subsampling = sample_indices(subsampling)

    def _columns(self, run: Run) -> int:
        return max(run.objective.predictions_per_sample, sum(run.objective.widths(exactly=True).values()))


class SqrtGGNMC(_SquareRoot):
    """`sqrt_ggn_mc`, `[mc_samples, N, *p]`: as `SqrtGGNExact`, with a random Sₙ for which E[SₙSₙᵀ] = Hₙ.

    Args:
        mc_samples: As for `DiagGGNMC`.
        subsampling: As for `BatchGrad`.
    """

    savefield, source = "sqrt_ggn_mc", "sampled_root"
    _cheaper = "DiagGGNMC, KFAC, subsampling or curvext.operators.GGN"

    def __init__(self, mc_samples: int = 1, subsampling: Iterable[int] | None = None) -> None:
        self.mc_samples, self.subsampling = positive_integer("mc_samples", mc_samples), sample_indices(subsampling)

    def _columns(self, run: Run) -> int:
        return self.mc_samples
