"""What the last steps of a loss tell: whether a `GradScaler` has scaled it, and what it is a mean over."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from curvext._engine import Divisor, count_of, output_shape, read_terms, saved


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
    """Return what the loss is a mean over, or "sum", leaving aside a scaler's factor."""
    factor = None if scale is None else Divisor(1 / float(scale), explicit=True)
    terms = read_terms(loss)
    return count_of([replace(term, divisors=tuple(d for d in term.divisors if d != factor)) for term in terms])
