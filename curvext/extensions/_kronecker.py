"""Kronecker factors of each parameter's block of the Gauss-Newton matrix or the empirical Fisher."""

from typing import Literal, get_args

from torch import Tensor

from curvext._engine import (
    MAX_DIM,
    NONE,
    Extension,
    FactorOptions,
    Factors,
    FactorSetting,
    FactorSum,
    Group,
    InputError,
    Merger,
    Padding,
    Parameters,
    ParameterSet,
    Reader,
    Run,
    SharedMoments,
    Source,
    biases_of,
    positive_integer,
)

Approximation = Literal["expand", "reduce", "backpack"]


def shared_moments(run: Run) -> SharedMoments:
    return SharedMoments(exposed=run.hook is not None)


def _padding(run: Run) -> Padding | None:
    return Padding(run.graph, run.plan) if any(call.masks for call in run.graph.calls) else None


def _padding_by(mask: Tensor | str, run: Run) -> Padding:
    if isinstance(mask, str):
        given = [found for call in run.graph.calls for found in call.arguments_named(mask)]
        if not given or any(other is not given[0] for other in given):
            raise InputError(
                f"The model was given {'several tensors' if given else 'no tensor [N, T]'} as '{mask}'. Name the "
                "argument that holds the padding mask, or pass that tensor itself as mask."
            )
        mask = given[0]
    call = run.graph.calls[0]
    if call.counts_rows and run.n not in mask.shape[: 1 + (call.batch_dim == 1)]:
        raise InputError(
            f"mask has shape {list(mask.shape)}, but the batch has {run.n} samples. It must be [N, T]. Over several "
            'batches, pass the name of the model\'s argument, such as mask="attention_mask".'
        )
    return Padding(run.graph, run.plan, mask)


def _weights_with_bias(run: Run) -> ParameterSet:
    joined = {id(run.graph.stored(weight)) for model in run.graph.models for weight, _ in biases_of(model)}
    return ParameterSet.union(ParameterSet.of(i) for i, p in enumerate(run.parameters) if id(p) in joined)


class KroneckerFactors(Extension):
    """Factors of Σ ssᵀ for the columns s of a source."""

    _cheaper, _merges_ranks = "a smaller max_dim", True

    mask: Tensor | str | None = None
    pairs = join_bias = False

    def __init__(
        self,
        *,
        approx: Approximation = "expand",
        max_dim: int = MAX_DIM,
        mask: Tensor | str | None = None,
        pairs: bool = False,
        join_bias: bool = False,
    ) -> None:
        if approx not in get_args(Approximation):
            raise ValueError(f"approx must be one of {', '.join(map(repr, get_args(Approximation)))}, not {approx!r}.")
        self.approx, self.max_dim = approx, positive_integer("max_dim", max_dim)
        if not isinstance(mask, str | None) and not (isinstance(mask, Tensor) and mask.ndim == 2):
            found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
            raise ValueError(f"mask must be a tensor [N, T], or the name of the argument that holds one, not {found}.")
        self.mask, self.pairs, self.join_bias = mask, pairs, join_bias

    def _quick_states(self, run: Run, factor: float) -> Reader:
        return self._factors_of(self._source(run), run)

    @property
    def _needs_common_samples(self) -> bool:
        return False

    def _factors_of(self, source: Source, run: Run) -> Reader:
        recipe = FactorOptions(
            self.approx, self.max_dim, run.shared(_padding) if self.mask is None else _padding_by(self.mask, run)
        )
        with_bias = run.shared(_weights_with_bias) if self.join_bias else NONE
        setting = FactorSetting(recipe, run.shared(shared_moments), run.plan.indirect, self.pairs, with_bias)
        return run.need(source, Factors, setting)

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return FactorSum(self, parameters, group)


class KFLR(KroneckerFactors):
    """`kflr`: a list of factors whose `kron` approximates the Gauss-Newton block of the flattened parameter.

    A weight `[out, in]` has `[B, A]`, with B from the output's cotangents s and A from the inputs a. One that
    is stored input side first has `[A, B]`. Any other parameter has `[block]`, exact. A factor of one
    dimension is a diagonal. The cotangents come from the exact root of H.

    Args:
        approx: How the T positions of a sample count, with ā their mean and s̄ their sum. `"expand"` gives
            A = Σ aaᵀ/(NT) and B = Σ ssᵀ; `"reduce"` gives A = Σ āāᵀ/N and B = Σ s̄s̄ᵀ; `"backpack"` gives
            A = Σ aaᵀ/N and B = Σ s̄s̄ᵀ.
        max_dim: A longer side is kept as its diagonal, with a warning.
        mask: `[N, T]`, or the name of the model's argument that holds it. Positions where it is zero are left out of A
            and of its count, so that padding changes nothing. An `attention_mask`, a `decoder_attention_mask` or a key
            padding mask that the model is told counts by default, in the layers that it belongs to. Any other holds
            in each layer that sees T positions of a sample.
        pairs: Give two factors also to a weight whose uses do not fit one outer product: tied embeddings, bags, fused
            experts, and weights in a loss on input derivatives. With l and r the vectors along its rows and columns
            at each position of each use, they are Σ |r|² llᵀ and Σ |l|² rrᵀ / Σ |l|²|r|².
        join_bias: Append a one to the inputs of each layer that has a trainable bias. The weight's factors are then
            those of the weight with the bias as its last input. The bias keeps its own block.
    """

    savefield, source = "kflr", "exact_root"


class KFAC(KroneckerFactors):
    """`kfac`: the factors of `KFLR`, with B estimated without bias from random columns s with E[ssᵀ] = H.

    Args:
        mc_samples: The number of columns, drawn from torch's global generator.
        approx: As for `KFLR`.
        max_dim: As for `KFLR`.
        mask: As for `KFLR`.
        pairs: As for `KFLR`.
        join_bias: As for `KFLR`.
    """

    savefield, source = "kfac", "sampled_root"

    def __init__(
        self,
        mc_samples: int = 1,
        *,
        approx: Approximation = "expand",
        max_dim: int = MAX_DIM,
        mask: Tensor | str | None = None,
        pairs: bool = False,
        join_bias: bool = False,
    ) -> None:
        self.mc_samples = positive_integer("mc_samples", mc_samples)
        super().__init__(approx=approx, max_dim=max_dim, mask=mask, pairs=pairs, join_bias=join_bias)


class EmpiricalKFAC(KroneckerFactors):
    """`kfac_emp`: factors of Σₙ gₙgₙᵀ, laid out as those of `KFLR`, with the gradient as the cotangent s.

    With the summed log-amplitude of a wave function as the loss, this is the Fisher matrix of variational
    Monte Carlo.

    Args:
        approx: As for `KFLR`.
        max_dim: As for `KFLR`.
        mask: As for `KFLR`.
        pairs: As for `KFLR`.
        join_bias: As for `KFLR`.
    """

    savefield = "kfac_emp"
