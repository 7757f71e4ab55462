"""Diagonals and square roots of the Gauss-Newton matrix."""

from collections.abc import Iterable

from einops import rearrange
from torch import Tensor

from curvext._engine import Block, Extension, Reader, Run, SampleSquares, positive_integer, sample_indices, squares
from curvext.extensions._gradients import InnerProducts, SumOfSquares, Values


class _Sampled:
    """Takes the number of random columns."""

    def __init__(self, mc_samples: int = 1) -> None:
        self.mc_samples = positive_integer("mc_samples", mc_samples)


class DiagGGNExact(SumOfSquares):
    """`diag_ggn_exact`, `p`: the diagonal of Σₙ Gₙ. It costs a sweep per prediction that one sample owns."""

    savefield, source = "diag_ggn_exact", "exact_root"


class DiagGGNMC(_Sampled, SumOfSquares):
    """`diag_ggn_mc`, `p`: an unbiased estimate of the diagonal of Σₙ Gₙ.

    Args:
        mc_samples: The number of random columns s, with E[ssᵀ] = H, drawn from torch's global generator.
    """

    savefield, source = "diag_ggn_mc", "sampled_root"


class SampleDiagonals(Extension):
    """Squares, summed over columns."""

    per_sample, degree, _cheaper = True, 2, "DiagGGNExact or DiagGGNMC"

    def reduce(self, block: Block) -> Tensor:
        return squares(block.values).sum(0)

    def _quick_states(self, run: Run, factor: float) -> Reader:
        return run.need(self._source(run), SampleSquares)


class BatchDiagGGNExact(SampleDiagonals):
    """`diag_ggn_exact_batch`, `[N, *p]`: the diagonal of each Gₙ."""

    savefield, source = "diag_ggn_exact_batch", "exact_root"


class BatchDiagGGNMC(_Sampled, SampleDiagonals):
    """`diag_ggn_mc_batch`, `[N, *p]`: an unbiased estimate of the diagonal of each Gₙ.

    Args:
        mc_samples: As for `DiagGGNMC`.
    """

    savefield, source = "diag_ggn_mc_batch", "sampled_root"


class _SquareRoot(Values):
    """The columns themselves."""

    def _plain(self, state: Tensor) -> Tensor:
        return state.transpose(0, 1).contiguous()


class SqrtGGNExact(_SquareRoot):
    """`sqrt_ggn_exact`, `[V, N, *p]`: JₙᵀSₙ with SₙSₙᵀ = Hₙ, where V counts the predictions of one sample.

    Joined over all parameters and flattened to a matrix R with V·N rows, RᵀR is the Gauss-Newton matrix.
    Where H has less than full rank, as for cross-entropy, the last columns are zero.

    Args:
        subsampling: As for `BatchGrad`.
    """

    savefield, source = "sqrt_ggn_exact", "exact_root"
    _cheaper = "SqrtGGNMC, DiagGGNMC, subsampling or curvext.operators.GGN"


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


class GGNGram(InnerProducts):
    """`ggn_gram`, `[V, N, V, N]`: the inner products of the rows of `sqrt_ggn_exact`.

    Summed over the parameters and read as a square matrix, its non-zero eigenvalues are those of the Gauss-Newton
    matrix. Where the inner products of a layer's inputs and cotangents are cheaper, the rows are never formed.
    """

    savefield, source = "ggn_gram", "exact_root"

    def _plain(self, state: Tensor) -> Tensor:
        return rearrange(state, "n m v w -> v n w m").contiguous()
