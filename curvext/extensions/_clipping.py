"""The sum of clipped per-sample gradients."""

import numpy as np
from torch import Tensor

from curvext._engine import Extension, Reader, Run, clipped_sum


class ClippedGrad(Extension):
    """`grad_clipped`, `p`: Σₙ gₙ · min(1, max_norm / ‖gₙ‖), with the norm taken over all trainable parameters.

    Per-sample gradients are stored only where they are smaller than their factors. gₙ carries the loss's reduction
    factor: with a mean, each gradient is divided by N before it is clipped. For private training, use
    `curvext.privacy`.

    Args:
        max_norm: The largest norm that one sample may contribute.
    """

    savefield = "grad_clipped"

    def __init__(self, max_norm: float) -> None:
        if not isinstance(max_norm, int | float | np.number) or not max_norm > 0:
            raise ValueError(f"max_norm must be a positive number, not {max_norm!r}.")
        self.max_norm: float = float(max_norm)

    def _quick_states(self, run: Run, factor: float) -> Reader:
        def weigh(squared: Tensor) -> Tensor:
            return (squared * (factor / self.max_norm) ** 2).clamp(min=1).rsqrt() * factor

        return clipped_sum(run, weigh)
