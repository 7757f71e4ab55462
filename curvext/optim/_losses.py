"""What the last steps of a loss tell: whether a `GradScaler` has scaled it, and what it is a mean over."""

import math

import torch
from torch import Tensor

from curvext._engine.base.torch.nodes import output_shape, saved
from curvext._engine.drivers.datasets.terms import read_terms


@torch.enable_grad()
def is_scaled(loss: Tensor, scaler: torch.amp.GradScaler) -> bool:
    """Tell whether the loss went through `scaler.scale`, which multiplies by a tensor of the scaler's own."""
    probe = scaler.scale(torch.ones((), device=loss.device, requires_grad=True))
    product, address = type(probe.grad_fn), saved(probe.grad_fn, "other").data_ptr()
    nodes = [loss.grad_fn] if loss.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        if isinstance(node, product) and (factor := saved(node, "other")) is not None and factor.data_ptr() == address:
            return True
        if math.prod(output_shape(node, 0)) == 1:
            found = {source for source, _ in node.next_functions if source is not None} - seen
            seen |= found
            nodes += found
    return False


def read_count(loss: Tensor, scale: Tensor | None) -> float | str | None:
    """Return what the loss is a mean over, or "sum". A factor that was written out may be a count or a constant."""
    inverse = None if scale is None else 1 / float(scale)
    terms = [[d for d in term.divisors if not (d.explicit and d.value == inverse)] for term in read_terms(loss)]
    if not any(terms):
        return "sum"
    means = ([divisor.value for divisor in divisors if not divisor.explicit] for divisors in terms)
    counts = {math.prod(mean) for mean in means if mean}
    return counts.pop() if len(counts) == 1 else None
