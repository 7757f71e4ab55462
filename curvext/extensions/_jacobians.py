"""The Jacobians of the predictions, and their inner products."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from curvext._engine.base.arguments import chosen_samples, picked, sample_indices
from curvext._engine.base.ranks import Group
from curvext._engine.curvature.sources import OneHotColumns
from curvext._engine.drivers.datasets.concatenation import Concatenation
from curvext._engine.drivers.datasets.merging import Merger, Parameters
from curvext._engine.forms.reductions.kernel import Kernel
from curvext._engine.forms.reductions.statistics import Stack
from curvext._engine.run.quantity import Reader
from curvext._engine.run.run import Run
from curvext.extensions._base import Comparison, Extension

if TYPE_CHECKING:
    from curvext.checks._reference import Reference


class Jacobian(Extension):
    """`jacobian`, `[N, V, *p]`: Jₙ, the derivatives of the V predictions of each sample.

    Any backward pass from the predictions, or from their loss, triggers it. Predictions count in row-major order, and
    several tensors in the order in which they were computed. A sample with fewer than V gets rows of zeros.

    Args:
        subsampling: As for `BatchGrad`.
    """

    savefield, source = "jacobian", "jacobian"
    _cheaper = "TangentKernel or subsampling"

    def __init__(self, subsampling: Iterable[int] | None = None) -> None:
        self.subsampling = sample_indices(subsampling)

    def _request(self, run: Run) -> Reader:
        samples = chosen_samples(self.subsampling, run.n)
        stack = run.need(self._source(run), Stack, run.objective.predictions_per_sample, samples, True)
        return lambda index: stack(index).transpose(0, 1)

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return Concatenation(self, parameters, group, degree=0, column_axis=1)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        return result, picked(reference.values(OneHotColumns())[index].transpose(0, 1), self.subsampling)


class TangentKernel(Extension):
    """`tangent_kernel`, `[N, V, N, V]`: JₙJₘᵀ, laid out as for `Jacobian`.

    Summed over the parameters, it is the empirical neural tangent kernel. Where the inner products of a layer's inputs
    and cotangents are cheaper, its Jacobians are never formed.
    """

    savefield, source = "tangent_kernel", "jacobian"
    _unmergeable = "it pairs samples of different batches. Accumulate Jacobian, and multiply those"

    def _request(self, run: Run) -> Reader:
        return run.need(self._source(run), Kernel, run.objective.predictions_per_sample)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        values = reference.values(OneHotColumns())[index]
        rows = values.reshape(*values.shape[:2], -1)
        return result, torch.einsum("vnp,wmp->nvmw", rows, rows)
