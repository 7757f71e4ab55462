"""Damping and trust region in proportion to the loss, so that a factor on the loss changes no step.

All values are scalar tensors, and none is read on the host.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

_FIRST_DAMPING, _LAST_DAMPING = 0.1, 1e-3  # Of the loss. Long steps early on can saturate units for good.
_TRUST = 0.1  # Of the loss.
_FOLLOWING, _RELAXING = 0.3, 0.02  # How far `recent` moves to the loss in a step, and `lowest` to `recent`.


class Levels(NamedTuple):
    """When the loss jumps, the damping rises with `recent`, while `lowest` keeps the trust region small.

    Attributes:
        recent: A running average of the loss's magnitude.
        lowest: The least of those. It creeps up to `recent`, since a new stream of data may be harder.
        damping: As set at the latest update.
        gain: A factor on the curvature, as set then.
    """

    recent: Tensor
    lowest: Tensor
    damping: Tensor
    gain: Tensor

    @classmethod
    def unknown(cls, like: Tensor) -> Self:
        return cls(*like.new_zeros(4))

    def after(self, loss: Tensor) -> Self:
        """Take in a loss. One that is zero or not finite says nothing of the scale."""
        size = loss.abs().nan_to_num(0, 0)
        recent = self.recent.where(size == 0, size.where(self.recent == 0, self.recent.lerp(size, _FOLLOWING)))
        relaxed = self.lowest.log().lerp(recent.log(), _RELAXING).exp()  # NaN while there is no lowest.
        # Below zero, a growing magnitude is progress.
        return self._replace(recent=recent, lowest=recent.where(loss < 0, recent.fmin(relaxed)))

    def at_update(self, steps: int, empirical_samples: int | None) -> Self:
        """Set damping and gain. The empirical Fisher of N samples is about loss / N times the Gauss-Newton matrix."""
        level = self.scale
        gain = torch.ones_like(level) if empirical_samples is None else empirical_samples / level
        return self._replace(damping=max(_FIRST_DAMPING / (steps + 1), _LAST_DAMPING) * level, gain=gain)

    @property
    def scale(self) -> Tensor:
        return _known(self.recent)

    @property
    def kl_clip(self) -> Tensor:
        return _TRUST * _known(self.lowest)


def _known(level: Tensor) -> Tensor:
    return level.masked_fill(level == 0, 1)
