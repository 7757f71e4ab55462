"""Signed roots of a Hessian that separates over samples: H = Σ s₊s₊ᵀ − Σ s₋s₋ᵀ."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import cached
from curvext._engine.base.errors import UnsupportedError
from curvext._engine.graph.ops import Edge
from curvext._engine.samples.owners import NOBODY, Owners

Columns = dict[Edge, Tensor]  # `[V, *shape]` for each tensor that they start from.
SIGNS = (1, -1)
NOT_FINITE = (
    "A second derivative is not finite at these values. Look for NaN in the forward pass, or for a root, a norm or a "
    "fractional power at zero, and add a small constant there."
)


class HessianSqrt:
    """A Hessian as a sum of terms, each with a signed weight and the sample that it belongs to.

    Samples do not meet, so one column carries a term of every sample at once.
    """

    must_be_finite = False

    def __init__(self, weights: Tensor, samples: Owners) -> None:
        self.weights, self._samples = weights, samples
        self._places: dict[int, Tensor] = {}

    def scales(self, sign: int) -> Tensor:
        return (self.weights if sign > 0 else -self.weights).clamp(min=0).sqrt()

    def _is_of(self, sign: int) -> Tensor:
        return ~(self.weights <= 0) if sign > 0 else self.weights < 0  # NaN goes on to the results.

    def places(self, sign: int) -> Tensor:
        """Return each term's place among its sample's terms of one sign, or else -1."""
        if sign not in self._places:
            order, firsts, is_owned = _by_sample(self._samples, len(self.weights), self.weights.device)
            chosen = (self._is_of(sign)[order] & is_owned).long()
            before = chosen.cumsum(0) - chosen
            self._places[sign] = torch.empty_like(order).index_copy_(
                0, order, (before - before[firsts] + 1) * chosen - 1
            )
        return self._places[sign]

    def count(self, sign: int, exactly: bool) -> Tensor:
        """Return the number of exact columns, or else just whether there are any."""
        if not len(self.weights):
            return self.weights.new_zeros((), dtype=torch.int64)
        return self.places(sign).max() + 1 if exactly else self._is_of(sign).any().long()

    def exact(self, sign: int, columns: slice) -> Columns:
        raise NotImplementedError

    def sampled(self, sign: int, count: int, scale: float) -> Columns:
        """Return random columns s with E[ssᵀ] = scale² H."""
        raise NotImplementedError


@cached
def _by_sample(samples: Owners, count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the order that sorts the terms by sample, where each one's sample then begins, and whether it has one."""
    ids = np.broadcast_to(samples.ids, count)
    order = np.argsort(ids, kind="stable")
    table = torch.tensor(
        np.stack([order, np.searchsorted(ids[order], ids[order]), ids[order] != NOBODY]), device=device
    )
    return table[0], table[1], table[2].bool()


def widths_of(roots: Sequence[HessianSqrt], exactly: bool, checked: bool = True) -> dict[tuple[HessianSqrt, int], int]:
    """Return `count` for each root and sign, in one read. `checked` refuses weights that are not finite."""
    parts = [(root, sign) for sign in SIGNS for root in roots]
    flaws = [(~root.weights.isfinite()).any().long() for root in roots if root.must_be_finite and checked]
    numbers = [*(root.count(sign, exactly) for root, sign in parts), *flaws]
    found = torch.stack([number.to(numbers[0].device) for number in numbers]).tolist() if numbers else []
    if any(found[len(parts) :]):
        raise UnsupportedError(NOT_FINITE)
    return dict(zip(parts, found))
