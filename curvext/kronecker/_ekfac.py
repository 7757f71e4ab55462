"""Eigenvalue-corrected K-FAC: the eigenvectors of the Kronecker factors, with the true curvature along them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from curvext._datasets.factors import FactorSum
from curvext._datasets.merging import feed_data, trainable
from curvext._datasets.passes import Data
from curvext._datasets.sums import Sum
from curvext._datasets.weights import LossReduction
from curvext._engine.quantity import Reader
from curvext._engine.run import Run
from curvext._forms.base import Form
from curvext._forms.indexed import Indexed
from curvext._forms.outer import Outer
from curvext._ranks import Group
from curvext._reductions import tally
from curvext._reductions.input_factor import MAX_DIM
from curvext._reductions.statistics import Squares
from curvext.extensions import KFAC, KFLR
from curvext.extensions._base import Extension
from curvext.kronecker._algebra import EigenBlock, Kronecker


def ekfac(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    data: Iterable[Any],
    *,
    mc_samples: int | None = None,
    max_dim: int = MAX_DIM,
    reduction: LossReduction = None,
    progress: bool = False,
    group: Group = None,
) -> dict[str, EigenBlock]:
    """Approximate each parameter's Gauss-Newton block G by Q diag(QᵀGQ) Qᵀ, in two passes over the data.

    Q = Q₁ ⊗ Q₂ holds the eigenvectors of the factors of `KFLR`. No matrix with these eigenvectors is closer to G in
    the Frobenius norm, and the Kronecker product of the factors is one of them.

    Args:
        model: Extended or not. `.grad`, buffers and results stay as they are.
        loss_fn: As for `accumulate`. It must be convex in the predictions.
        data: As for `accumulate`, but no iterator.
        mc_samples: If given, both passes use that many random columns, as `KFAC` does, in place of the exact root.
        max_dim: A longer side keeps the identity as its eigenvectors.
        reduction: As for `accumulate`.
        progress: Whether to show a progress bar.
        group: A process group whose ranks each hold a shard of the data.

    Returns:
        For each trainable parameter's name, a block with the methods of `Kronecker`.
    """
    if isinstance(data, Iterator):
        raise TypeError("ekfac reads `data` twice, but an iterator can be read once. Pass `list(data)`.")
    batches = Data(model, loss_fn, data, reduction=reduction, progress=progress, group=group)
    parameters = trainable(batches.model)
    factors = FactorSum(
        KFLR(max_dim=max_dim) if mc_samples is None else KFAC(mc_samples, max_dim=max_dim), parameters, group
    )
    divisor = feed_data(batches, [factors], "Eigenvectors")
    blocks = {name: Kronecker(each)._eigen for name, each in factors.finish(divisor).items()}
    # A single factor is the block itself, so its eigenvalues are right already.
    if inexact := {
        name: p for name, p in parameters.items() if name in factors.reached and len(blocks[name].bases) > 1
    }:
        for name in inexact:
            _share_bases(blocks[name], group)
        squares = Sum(
            _RotatedDiagonal({id(p): blocks[name] for name, p in inexact.items()}, mc_samples), inexact, group
        )
        for name, diagonal in squares.finish(feed_data(batches, [squares], "Eigenvalues")).items():
            checked = Kronecker([diagonal.flatten()])._eigen.eigenvalues
            blocks[name].eigenvalues = checked.view(blocks[name].eigenvalues.shape)
    return blocks


def _share_bases(block: EigenBlock, group: Group) -> None:
    """Repeated eigenvalues leave a choice of eigenvectors, which unlike machines may make differently."""
    if group is not None:
        block.bases = [None if basis is None else basis.contiguous() for basis in block.bases]
        for basis in (basis for basis in block.bases if basis is not None):
            dist.broadcast(basis, group=group, group_src=0)


class _RotatedDiagonal(Extension):
    """diag(QᵀGQ), in the parameter's shape. `blocks` has the Q for the `id` of each parameter."""

    def __init__(self, blocks: dict[int, EigenBlock], mc_samples: int | None) -> None:
        self._blocks, self.mc_samples = blocks, mc_samples
        self.source = "exact_root" if mc_samples is None else "sampled_root"

    def _request(self, run: Run) -> Reader:
        return run.need(self._source(run), _RotatedSquares, self._blocks.__getitem__)


class _RotatedSquares(tally.Reduction):
    """Σᵥₙ (Qᵀg)²."""

    def __init__(self, owner: tally.Tally, block_of: Callable[[int], EigenBlock]) -> None:
        super().__init__(owner)
        self._block = block_of(id(self.parameter))
        self._rotated = tally.Tally(self.parameter, self.workshop, self.index)
        self._squares = self._rotated.need((Squares, ()))

    def shortcut(self, form: Form, place: tally.Place) -> bool:
        self._rotated.add(_rotate(form, self._block), place)
        return True

    def result(self) -> Tensor:
        return self._squares.result()


def _rotate(form: Form, block: EigenBlock) -> Form:
    """Return the form of Qᵀg. An outer product stays one, so its gradients need not be built."""
    if isinstance(form, Outer | Indexed) and form.matrix == block.eigenvalues.shape:
        for_outputs, for_inputs = block.bases[::-1] if form.inputs_first else block.bases
        if isinstance(form, Outer):
            return form.like(_times(form.outputs, for_outputs), _times(form.inputs, for_inputs))
        if for_inputs is None:
            return form.like(_times(form.outputs, for_outputs), form.ids, form.counted)
    return form.mapped(form.shape, lambda gradients: block.to_eigenbasis(gradients.flatten(0, 1)).view_as(gradients))


def _times(vectors: Tensor, basis: Tensor | None) -> Tensor:
    return vectors if basis is None else vectors.to(basis.dtype) @ basis
