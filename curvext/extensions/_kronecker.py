"""Kronecker factors of each parameter's block of the Gauss-Newton matrix or the empirical Fisher."""

from typing import Literal, get_args

from curvext._engine.publisher import Reader
from curvext._engine.run import Extension, Run
from curvext._engine.sources import Gradient, Source
from curvext._forms.factors import Factors
from curvext.extensions._options import GaussNewton, positive_integer

Approximation = Literal["expand", "reduce", "backpack"]
MAX_DIM = 16384


class _Kronecker(Extension):
    _cheaper = "a smaller max_dim"

    def __init__(self, *, approx: Approximation = "expand", max_dim: int = MAX_DIM) -> None:
        if approx not in get_args(Approximation):
            raise ValueError(f"approx must be one of {', '.join(map(repr, get_args(Approximation)))}, not {approx!r}.")
        self.approx, self.max_dim = approx, positive_integer("max_dim", max_dim)

    def _root(self, run: Run) -> Source:
        return Gradient()

    def _request(self, run: Run) -> Reader:
        return run.need(self._root(run), Factors, self.approx, self.max_dim, run.moments)


class KFLR(GaussNewton, _Kronecker):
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


class KFAC(GaussNewton, _Kronecker):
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


class EmpiricalKFAC(_Kronecker):
    """`kfac_emp`: factors of Σₙ gₙgₙᵀ, laid out as those of `KFLR`, with the gradient as the cotangent s.

    With the summed log-amplitude of a wave function as the loss, this is the Fisher matrix of variational
    Monte Carlo.

    Args:
        approx: As for `KFLR`.
        max_dim: As for `KFLR`.
    """

    savefield = "kfac_emp"
