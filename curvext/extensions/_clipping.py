"""The sum of clipped per-sample gradients."""

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from curvext._curvature.sources import Gradient
from curvext._datasets.merging import Merger, Parameters
from curvext._datasets.sums import Sum
from curvext._engine.quantity import Reader
from curvext._engine.run import Run
from curvext._ranks import Group
from curvext._reductions.statistics import Kept, Norms
from curvext.extensions._base import Comparison, Extension

if TYPE_CHECKING:
    from curvext._verify.reference import Reference


class ClippedGrad(Extension):
    """`grad_clipped`, `p`: Σₙ gₙ · min(1, max_norm / ‖gₙ‖), with the norm taken over all trainable parameters.

    The per-sample gradients are never stored. gₙ carries the loss's reduction factor, so private
    training needs `reduction="sum"`: with a mean, each gradient is divided by N before it is clipped.

    Args:
        max_norm: The largest norm that one sample may contribute.
    """

    savefield, _is_first_order = "grad_clipped", True

    def __init__(self, max_norm: float) -> None:
        if not isinstance(max_norm, int | float | np.number) or not max_norm > 0:
            raise ValueError(f"max_norm must be a positive number, not {max_norm!r}.")
        self.max_norm: float = float(max_norm)

    def _request(self, run: Run) -> Reader:
        run.plan.require_common_samples(type(self).__name__)
        run.results_are_joint = True
        norms, kept, count = run.need(Gradient(), Norms), run.need(Gradient(), Kept), len(run.parameters)

        @cache
        def factors() -> Tensor:
            first = norms(0)
            squared = sum((norms(index).to(first.device) for index in range(1, count)), first)
            return (squared / self.max_norm**2).clamp(min=1).rsqrt()

        return lambda index: kept(index).weighted_total(factors())

    def _merger(self, parameters: Parameters, group: Group) -> Merger:
        return _ClippedSum(self, parameters, group)

    def _compare(self, result: Any, index: int, reference: "Reference") -> Comparison:
        factors = (self.max_norm / reference.norms).clamp(max=1)
        return result, torch.tensordot(factors.to(reference.gradients[index]), reference.gradients[index], 1)


class _ClippedSum(Sum):
    """Which gradients are clipped depends on the divisor. The first guess, 1, is right for a summed loss."""

    extension: ClippedGrad

    def __init__(self, extension: Extension, parameters: Parameters, group: Group, divisor: float = 1.0) -> None:
        super().__init__(extension, parameters, group)
        self._divisor = divisor

    def _reader(self, run: Run, weight: float) -> Reader:
        return ClippedGrad(self.extension.max_norm * self._divisor / weight)._request(run)

    def second_try(self, divisor: float) -> Merger | None:
        return None if divisor == self._divisor else _ClippedSum(self.extension, self.parameters, self.group, divisor)
