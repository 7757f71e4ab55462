"""The sum of clipped per-sample gradients."""

from functools import cache

import numpy as np
from torch import Tensor

from curvext._engine.publisher import Reader
from curvext._engine.run import Extension, Run
from curvext._engine.sources import Gradient
from curvext._forms.reductions import Kept, Norms


class ClippedGrad(Extension):
    """`grad_clipped`, `p`: Σₙ gₙ · min(1, max_norm / ‖gₙ‖), with the norm taken over all trainable parameters.

    The per-sample gradients are never stored. gₙ carries the loss's reduction factor, so private
    training needs `reduction="sum"`: with a mean, each gradient is divided by N before it is clipped.

    Args:
        max_norm: The largest norm that one sample may contribute.
    """

    savefield = "grad_clipped"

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
