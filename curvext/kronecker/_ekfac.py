"""Eigenvalue-corrected K-FAC: the eigenvectors of the Kronecker factors, with the true curvature along them."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import prod
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from curvext._engine import (
    MAX_DIM,
    Adder,
    Data,
    FactorSum,
    Group,
    LossReduction,
    Merger,
    Parameters,
    Run,
    Squares,
    feed_data,
    outside_inference,
    sum_over_ranks,
    trainable,
)
from curvext.extensions._kronecker import KFAC, KFLR, EmpiricalKFAC, KroneckerFactors
from curvext.kronecker._algebra import EigenBlock, Kronecker, naming
from curvext.kronecker._decomposition import decompose
from curvext.kronecker._rotation import Rotation
from curvext.kronecker._scope import Scope, fits_both, partners


@outside_inference()
def ekfac(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    data: Iterable[Any],
    *,
    params: Iterable[Tensor] | None = None,
    mc_samples: int | None = None,
    empirical: bool = False,
    mask: Tensor | str | None = None,
    pairs: bool = False,
    join_bias: bool = False,
    max_dim: int = MAX_DIM,
    allow_coupling: bool = False,
    reduction: LossReduction = None,
    progress: bool = False,
    group: Group = None,
) -> dict[str, EigenBlock]:
    """Approximate each parameter's Gauss-Newton block G by Q diag(QᵀGQ) Qᵀ, in two passes over the data.

    Q = Q₁ ⊗ Q₂ holds the eigenvectors of the factors of `KFLR`. No matrix with these eigenvectors is closer to G in
    the Frobenius norm, and the Kronecker product of the factors is one of them.

    Args:
        model: Extended or not. `.grad`, buffers and results stay as they are.
        loss_fn: As for `accumulate`. It must be convex in the predictions, unless `empirical`.
        data: As for `accumulate`, but no iterator.
        params: The parameters to compute for. By default all that are trainable.
        mc_samples: If given, both passes use that many random columns, as `KFAC` does, in place of the exact root.
        empirical: Take the empirical Fisher Σ gₙgₙᵀ for G, as `EmpiricalKFAC` does. A mean's factor enters it squared.
        mask: As for `KFLR`. Over several batches, give the name of the model's argument.
        pairs: As for `KFLR`.
        join_bias: Let a weight's block cover its bias too, as the last input. That bias then has no block of its own.
        max_dim: A longer side keeps the identity as its eigenvectors.
        allow_coupling: As for `extract`.
        reduction: As for `accumulate`.
        progress: Whether to show a progress bar.
        group: A process group whose ranks each hold a shard of the data. For a model under `fully_shard` it is that of
            its mesh. Each rank gets the whole blocks.

    Returns:
        For each parameter's name, a block with the methods of `Kronecker`.
    """
    if isinstance(data, Iterator):
        raise TypeError("ekfac reads `data` twice, but an iterator can be read once. Pass `list(data)`.")
    if empirical and mc_samples is not None:
        raise ValueError("The empirical Fisher takes the labels of the data and samples none. Leave out mc_samples.")
    kind: Any = EmpiricalKFAC if empirical else KFLR if mc_samples is None else partial(KFAC, mc_samples)
    factors_of = partial(kind, max_dim=max_dim, mask=mask, pairs=pairs)
    batches = Data(model, loss_fn, data, reduction=reduction, progress=progress, group=group, takes_shards=True)
    parameters = trainable(batches.model, params)

    biases = partners(batches.model, parameters) if join_bias else {}
    scopes, inexact = _decomposed(batches, factors_of(join_bias=join_bias), parameters, biases, allow_coupling)
    covered = {id(parameter) for scope in scopes for parameter in scope.parameters}
    # Only the pass shows which weights have a side for their bias to join.
    if left := {name: parameter for name, parameter in parameters.items() if id(parameter) not in covered}:
        more, more_inexact = _decomposed(batches, factors_of(), left, {}, allow_coupling)
        scopes, inexact = scopes + more, inexact + more_inexact
    if inexact:
        squares = _Eigenvalues(factors_of(), parameters, inexact, batches.group)
        squares.finish(feed_data(batches, [squares], "Eigenvalues", allow_coupling))
    blocks = {scope.name: scope.block for scope in scopes}
    return {name: block for name in parameters if (block := blocks.get(name))}


def _decomposed(
    batches: Data, extension: KroneckerFactors, parameters: Parameters, biases: dict[str, str], allow_coupling: bool
) -> tuple[list[Scope], list[Scope]]:
    """Make a pass for the factors. Return the scopes that they fit, and those whose eigenvalues are to be corrected."""
    joined = set(biases.values())
    sums = FactorSum(extension, {name: p for name, p in parameters.items() if name not in joined}, batches.group)
    factors, reached = sums.finish(feed_data(batches, [sums], "Eigenvectors", allow_coupling)), sums.reached
    del sums  # Each factor is freed once it is decomposed.
    _require_finite(factors)
    scopes, inexact = [], []
    for name in list(factors):
        sizes, weight = [len(factor) for factor in factors[name]], parameters[name]
        bias = (
            parameters[biases[name]] if name in biases and fits_both(sizes, weight, parameters[biases[name]]) else None
        )
        if bias is None and prod(sizes) != weight.numel():
            continue
        with naming(name):
            block = Kronecker(factors.pop(name))._eigen
        scopes.append(Scope(name, block, weight, bias))
        if name in reached and len(sizes) > 1:  # A single factor is the block itself.
            _share_bases(block, batches.group)
            inexact.append(scopes[-1])
    return scopes, inexact


def _require_finite(factors: dict[str, list[Tensor]]) -> None:
    """Look at all before any is decomposed. What is not finite spreads, so the user needs to see how far."""
    if flawed := [name for name, each in factors.items() if not all(factor.isfinite().all() for factor in each)]:
        listed = ", ".join(map(repr, flawed if len(flawed) <= 8 else flawed[:4] + flawed[-4:]))
        raise ValueError(
            f"The Kronecker factors of {listed}{f' and {len(flawed) - 8} more' if len(flawed) > 8 else ''} are not "
            "finite. Look for NaN or infinity in the data, the weights and the loss, or for overflow in half precision."
        )


def _share_bases(block: EigenBlock, group: Group) -> None:
    """Repeated eigenvalues leave a choice of eigenvectors, which unlike machines may make differently."""
    if group is not None:
        block.bases = [None if basis is None else basis.contiguous() for basis in block.bases]
        for basis in (basis for basis in block.bases if basis is not None):
            dist.broadcast(basis, group=group, group_src=0)


class _Eigenvalues(Merger):
    """Replaces the eigenvalues of the scopes' blocks by diag(QᵀGQ) = Σᵥₙ (Qᵀg)², for the source of an extension."""

    extension: KroneckerFactors

    def __init__(self, extension: KroneckerFactors, parameters: Parameters, scopes: list[Scope], group: Group) -> None:
        covered = {id(parameter) for scope in scopes for parameter in scope.parameters}
        super().__init__(extension, {name: p for name, p in parameters.items() if id(p) in covered}, group)
        self._scopes, self._degree = scopes, 2 * extension._degree_of_values
        self._blocks = {scope.name: scope.block for scope in scopes if scope.block}
        for block in self._blocks.values():
            block.eigenvalues.zero_()

    def request(self, run: Run, weight: float) -> Adder | None:
        if not weight:
            return None
        rotation = Rotation(run, self.extension._source(run), self._scopes, Squares)

        def add(name: str, index: int) -> None:
            for scope, squares in rotation.finished(index):
                total = self._blocks[scope.name].eigenvalues
                total.add_(squares.view(total.shape), alpha=weight**self._degree)

        return add

    def finish(self, divisor: float) -> dict[str, EigenBlock]:
        for name, block in self._blocks.items():
            total = sum_over_ranks(block.eigenvalues, self.group).div_(divisor**self._degree)
            with naming(name):
                block.eigenvalues = decompose([total.flatten()])[0].values.view(total.shape)
        return self._blocks
