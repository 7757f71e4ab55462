"""From the losses of one piece to the sums of their clipped gradients."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from curvext._engine.context import compute
from curvext._engine.quantity import Quantity, Reader
from curvext._engine.run import Run
from curvext._errors import UnsupportedError
from curvext.extensions._clipping import clipped_sum
from curvext.privacy._separation import require_one_loss_each

_STABILITY = 0.01  # Of automatic clipping.


def clipped_sums(losses: Tensor, parameters: Sequence[Tensor], clipping: str, max_norm: float) -> dict[Tensor, Tensor]:
    """Return Σₙ clip(gₙ) for each parameter of the models that made the losses `[N]`. Nothing else is changed."""
    bound = max_norm / len(parameters) ** 0.5 if clipping == "per_layer" and parameters else max_norm
    weigh = partial(CLIPPINGS[clipping], bound)
    sums = _Sums(partial(clipped_sum, weigh=weigh, drops_zeros=True, by_parameter=clipping == "per_layer"), len(losses))
    if not compute(losses, torch.ones_like(losses), parameters, lambda run: [sums]):
        raise UnsupportedError(
            "The losses depend on no trainable parameter of the engine's model. Compute them with that model."
        )
    return sums.found


def _flat(max_norm: float, squared: Tensor) -> Tensor:
    return (max_norm / squared.sqrt().clamp(min=max_norm)).nan_to_num(0)


def _automatic(max_norm: float, squared: Tensor) -> Tensor:
    return (max_norm / (squared.sqrt() + _STABILITY)).nan_to_num(0)


def _per_layer(max_norm: float, squared: Tensor) -> Tensor:
    return _flat(max_norm, squared) * squared.isfinite().all(0)


# From squared norms to weights, which are zero where a gradient is not finite.
CLIPPINGS = {"flat": _flat, "per_layer": _per_layer, "automatic": _automatic}


class _Sums(Quantity):
    """Checks the losses, and collects what a reader gives for each parameter."""

    def __init__(self, request: Callable[[Run], Reader], count: int) -> None:
        self.savefield, self._clip, self._count = "private gradients", request, count
        self.found: dict[Tensor, Tensor] = {}

    def _request(self, run: Run) -> Reader:
        require_one_loss_each(run, self._count)
        parameters, read = run.parameters, self._clip(run)
        return lambda index: self.found.setdefault(parameters[index], read(index))
