"""Kronecker factors of each parameter's block of the Gauss-Newton matrix or the empirical Fisher."""

from typing import TYPE_CHECKING, Any, Literal, get_args

from torch import Tensor

from curvext._curvature.sources import Gradient, Source
from curvext._datasets.factors import FactorSum
from curvext._datasets.merging import Merger, Parameters
from curvext._engine.quantity import Reader
from curvext._engine.run import Run
from curvext._options import positive_integer
from curvext._ranks import Group
from curvext._reductions.factors import MAX_DIM, Factors, SharedMoments
from curvext.extensions._base import Comparison, Extension, GaussNewton

if TYPE_CHECKING:
    from curvext._verify.reference import Reference

Approximation = Literal["expand", "reduce", "backpack"]


def shared_moments(run: Run) -> SharedMoments:
    return SharedMoments(exposed=run.hook is not None)


class KroneckerFactors(Extension):
    """Factors of Σ ssᵀ for the columns s of a source."""

    _degree = 1  # In a factor on the loss.
    _cheaper = "a smaller max_dim"

    def __init__(self, *, approx: Approximation = "expand", max_dim: int = MAX_DIM) -> None:
        if approx not in get_args(Approximation):
            raise ValueError(f"approx must be one of {', '.join(map(repr, get_args(Approximation)))}, not {approx!r}.")
        self.approx, self.max_dim = approx, positive_integer("max_dim", max_dim)

    def _root(self, run: Run) -> Source:
        return Gradient()

    def _request(self, run: Run) -> Reader:
        return self._factors_of(self._root(run), run)

    def _factors_of(self, source: Source, run: Run) -> Reader:
        return run.need(source, Factors, self.approx, self.max_dim, run.shared(shared_moments))

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return FactorSum(self, parameters, group)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        if len(result) > 1:
            return None
        diagonal = result[0] if result[0].ndim == 1 else result[0].diagonal()
        return reference.entries(diagonal.view(reference.units[index].shape[1:]), index), self._diagonal(
            index, reference
        )

    def _diagonal(self, index: int, reference: "Reference") -> Tensor:
        return reference.ggn(getattr(self, "mc_samples", None))[index].sum(0)


class KFLR(GaussNewton, KroneckerFactors):
    """`kflr`: a list of factors whose `kron` approximates the Gauss-Newton block of the flattened parameter.

    A weight `[out, in]` has `[B, A]`, with B from the output's cotangents s and A from the inputs a. One that
    is stored input side first has `[A, B]`. Any other parameter has `[block]`, exact. A factor of one
    dimension is a diagonal. The cotangents come from the exact root of H.

    Args:
        approx: How the T positions of a sample count, with ā their mean and s̄ their sum. `"expand"` gives
            A = Σ aaᵀ/(NT) and B = Σ ssᵀ; `"reduce"` gives A = Σ āāᵀ/N and B = Σ s̄s̄ᵀ; `"backpack"` gives
            A = Σ aaᵀ/N and B = Σ s̄s̄ᵀ.
        max_dim: A longer side is kept as its diagonal, with a warning.
    """

    savefield = "kflr"


class KFAC(GaussNewton, KroneckerFactors):
    """`kfac`: the factors of `KFLR`, with B estimated without bias from random columns s with E[ssᵀ] = H.

    Args:
        mc_samples: The number of columns, drawn from torch's global generator.
        approx: As for `KFLR`.
        max_dim: As for `KFLR`.
    """

    savefield = "kfac"

    def __init__(self, mc_samples: int = 1, *, approx: Approximation = "expand", max_dim: int = MAX_DIM) -> None:
        self.mc_samples = positive_integer("mc_samples", mc_samples)
        super().__init__(approx=approx, max_dim=max_dim)


class EmpiricalKFAC(KroneckerFactors):
    """`kfac_emp`: factors of Σₙ gₙgₙᵀ, laid out as those of `KFLR`, with the gradient as the cotangent s.

    With the summed log-amplitude of a wave function as the loss, this is the Fisher matrix of variational
    Monte Carlo.

    Args:
        approx: As for `KFLR`.
        max_dim: As for `KFLR`.
    """

    savefield, _degree = "kfac_emp", 2

    def _diagonal(self, index: int, reference: "Reference") -> Tensor:
        return reference.entries(reference.gradients[index], index).square().sum(0)
