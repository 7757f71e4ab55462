"""From the losses of one piece to the sums of their clipped gradients."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from curvext._engine import Reader, Run, UnsupportedError, clipped_sum, compute
from curvext.privacy._separation import require_one_loss_each

Weigh = Callable[[Tensor], Tensor]
_STABILITY = 0.01  # Of automatic clipping.


def clipped_sums(
    losses: Tensor,
    parameters: Sequence[Tensor],
    clipping: str,
    max_norm: float,
    look: Callable[[Run], None] = lambda run: None,
) -> dict[Tensor, Tensor]:
    """Return Σₙ clip(gₙ) for each parameter of the models that made the losses `[N]`. Nothing else is changed.

    `look` sees the run before it begins, and may refuse it.
    """
    sums: dict[Tensor, Tensor] = {}

    def ask(run: Run) -> Reader:
        require_one_loss_each(run, len(losses))
        weigh = _weigher(clipping, max_norm, parameters)
        if run.plan.slow_uses and run.n > 1:
            weigh = partial(_unless_all_dropped, weigh)
        if not all(call.counts_rows for call in run.graph.calls):
            weigh = partial(_unless_several_dropped, weigh)
        look(run)
        reached, read = run.parameters, clipped_sum(run, weigh, drops_zeros=True, by_parameter=clipping == "per_layer")
        return lambda index: sums.setdefault(reached[index], read(index))

    if not compute(losses, torch.ones_like(losses), parameters, ask):
        raise UnsupportedError(
            "The losses depend on no trainable parameter of the engine's model. Compute them with that model."
        )
    return sums


def clipped_gradient(
    terms: Iterable[Tensor], parameters: Sequence[Tensor], clipping: str, max_norm: float
) -> dict[Tensor, Tensor]:
    """Return clip(g) for one sample whose loss is the sum of the terms. It is plain autograd, so any model will do."""
    totals: dict[Tensor, Tensor] = {}
    for term in terms:
        for parameter, part in zip(parameters, torch.autograd.grad(term, parameters, allow_unused=True)):
            if part is not None:
                part = part.to_dense().to(torch.promote_types(part.dtype, torch.float32))
                totals[parameter] = totals[parameter] + part if parameter in totals else part
    if not totals:
        return {}
    device = next(iter(totals)).device
    squared = torch.stack([torch.linalg.vector_norm(total).to(device) for total in totals.values()]).square()
    weights = _weigher(clipping, max_norm, parameters)(squared if clipping == "per_layer" else squared.sum())
    for parameter, weight in zip(totals, weights.expand(len(totals))):
        totals[parameter] = (totals[parameter] * weight.to(parameter.device)).nan_to_num_(0, 0, 0)
    return totals


def _weigher(clipping: str, max_norm: float, parameters: Sequence[Tensor]) -> Weigh:
    bound = max_norm / len(parameters) ** 0.5 if clipping == "per_layer" and parameters else max_norm
    return partial(CLIPPINGS[clipping], bound)


def _flat(max_norm: float, squared: Tensor) -> Tensor:
    return (max_norm / squared.sqrt().clamp(min=max_norm)).nan_to_num(0)


def _automatic(max_norm: float, squared: Tensor) -> Tensor:
    return (max_norm / (squared.sqrt() + _STABILITY)).nan_to_num(0)


def _per_layer(max_norm: float, squared: Tensor) -> Tensor:
    return _flat(max_norm, squared) * squared.isfinite().all(0)


# From squared norms to weights, which are zero where a gradient is not finite.
CLIPPINGS = {"flat": _flat, "per_layer": _per_layer, "automatic": _automatic}


def _unless_all_dropped(weigh: Weigh, squared: Tensor) -> Tensor:
    """The slow path zeroes the other samples' cotangents, but zero times their NaN is NaN."""
    if not (weights := weigh(squared)).any():
        raise UnsupportedError(
            "A gradient is not finite, and on the slow path that spoils those of all samples in the piece. Remove the "
            "cause, use pieces of one sample, or give the layer a rule with register_rule."
        )
    return weights


def _unless_several_dropped(weigh: Weigh, squared: Tensor) -> Tensor:
    """A mask keeps no NaN inside its document."""
    if torch.atleast_2d(squared).isnan().any(0).sum() > 1:
        raise UnsupportedError(
            "Several gradients are not finite, and the samples may share rows, so one may have spoiled the others. "
            "Remove the cause, or use pieces of one sample."
        )
    return weigh(squared)
