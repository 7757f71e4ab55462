"""Per-sample gradients and their statistics."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from curvext._engine import (
    GRADIENT,
    Block,
    Dots,
    Extension,
    Kernel,
    Norms,
    Reader,
    Run,
    Squares,
    Stack,
    as_real,
    chosen_samples,
    sample_indices,
    squared_lengths,
    squares,
)


class Values(Extension):
    """The values themselves, for all samples or for some. A state is `[n, V, *p]`."""

    per_sample, degree = True, 1

    def __init__(self, subsampling: Iterable[int] | None = None) -> None:
        self.subsampling = sample_indices(subsampling)

    def reduce(self, block: Block) -> Tensor:
        return block.values.transpose(0, 1)

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], 1)

    def _quick_states(self, run: Run, factor: float) -> Reader:
        source, samples = self._source(run), chosen_samples(self.subsampling, run.n)
        stack = run.need(source, Stack, self._columns(run), samples, self.source == "jacobian")
        return lambda index: stack(index).transpose(0, 1)

    def _joined(self, states: list[Tensor]) -> Tensor:
        """Longer sequences have more columns, and a root stays one when columns of zeros are added."""
        most = max(state.shape[1] for state in states)
        margins = ([0, 0] * (state.ndim - 2) + [0, most - state.shape[1]] for state in states)
        return torch.cat([F.pad(state, margin) if margin[-1] else state for state, margin in zip(states, margins)])

    @property
    def _subsampling(self) -> list[int] | None:
        return self.subsampling

    @property
    def _needs_common_samples(self) -> bool:
        return self.source == "gradient"


class SumOfSquares(Extension):
    """Squares, summed over columns and samples."""

    degree = 2

    def reduce(self, block: Block) -> Tensor:
        return squares(block.values).sum((0, 1))

    def _quick_states(self, run: Run, factor: float) -> Reader:
        return run.need(self._source(run), Squares)


class InnerProducts(Extension):
    """Between all columns of all samples. A state is `[N, N, V, V]`."""

    def reduce_pair(self, first: Block, second: Block) -> Tensor:
        left, right = (as_real(block.values)[..., None].flatten(2) for block in (first, second))
        return torch.einsum("vnp,wmp->nmvw", left, right)

    def _quick_states(self, run: Run, factor: float) -> Reader:
        kernel = run.need(self._source(run), Kernel, self._columns(run))
        return lambda index: rearrange(kernel(index), "n v m w -> n m v w")

    @property
    def _needs_common_samples(self) -> bool:
        return False


class BatchGrad(Values):
    """`grad_batch`, `[N, *p]`: the gradient gₙ of each sample.

    Args:
        subsampling: The samples to keep, in this order, repeats included. They keep the whole batch's
            reduction factor.
    """

    savefield = "grad_batch"
    _cheaper = "BatchL2Grad, Variance, ClippedGrad or BatchDotGrad, subsampling, or an extension_hook that deletes it"

    def reduce(self, block: Block) -> Tensor:
        return block.values[0]

    def _quick_states(self, run: Run, factor: float) -> Reader:
        stack = run.need(GRADIENT, Stack, 1, chosen_samples(self.subsampling, run.n))
        return lambda index: stack(index).squeeze(0)

    def _joined(self, states: list[Tensor]) -> Tensor:
        return torch.cat(states)


class BatchL2Grad(Extension):
    """`batch_l2`, `[N]`: the squared norm ‖gₙ‖² of each sample's gradient."""

    savefield, per_sample, degree = "batch_l2", True, 2

    def reduce(self, block: Block) -> Tensor:
        return squared_lengths(block.values[0, ..., None].flatten(1))

    def _quick_states(self, run: Run, factor: float) -> Reader:
        return run.need(GRADIENT, Norms)


class SumGradSquared(SumOfSquares):
    """`sum_grad_squared`, `p`: Σₙ gₙ², elementwise."""

    savefield = "sum_grad_squared"


class BatchDotGrad(Extension):
    """`batch_dot`, `[N, N]`: the inner products gₙ·gₘ."""

    savefield = "batch_dot"

    def reduce_pair(self, first: Block, second: Block) -> Tensor:
        left, right = (as_real(block.values[0])[..., None].flatten(1) for block in (first, second))
        return left @ right.T

    def _quick_states(self, run: Run, factor: float) -> Reader:
        return run.need(GRADIENT, Dots)
