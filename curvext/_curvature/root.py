"""Signed roots of a Hessian that separates over samples: H = Σ s₊s₊ᵀ − Σ s₋s₋ᵀ."""

import numpy as np
import torch
from torch import Tensor

from curvext._samples.owners import NOBODY
from curvext._samples.rows import rank_within_sample
from curvext._sweep.ops import Edge

Columns = dict[Edge, Tensor]  # `[V, *shape]` for each tensor that they start from.


class Root:
    """A Hessian as a sum of terms, each with a signed weight and the sample that it belongs to.

    Samples do not meet, so one column carries a term of every sample at once.
    """

    def __init__(self, weights: Tensor, samples: np.ndarray) -> None:
        self.weights, self._samples = weights, samples
        self._places: dict[int, tuple[Tensor, int]] = {}

    def has(self, sign: int) -> bool:
        return not (sign * self.weights <= 0).all() if sign > 0 else bool((self.weights < 0).any())

    def scales(self, sign: int) -> Tensor:
        return (sign * self.weights).clamp(min=0).sqrt()

    def places(self, sign: int) -> tuple[Tensor, int]:
        """Return each term's place among its sample's terms of one sign (else -1), and the number of places."""
        if sign not in self._places:
            chosen = (self.scales(sign) != 0).cpu().numpy() & (self._samples != NOBODY)
            places = np.full(chosen.shape, -1)
            places[chosen] = rank_within_sample(self._samples[chosen])
            self._places[sign] = torch.from_numpy(places).to(self.weights.device), int(places.max(initial=-1)) + 1
        return self._places[sign]

    def width(self, sign: int) -> int:
        """Return the number of exact columns."""
        return self.places(sign)[1]

    def exact(self, sign: int, columns: slice) -> Columns:
        raise NotImplementedError

    def sampled(self, sign: int, count: int, scale: float) -> Columns:
        """Return random columns s with E[ssᵀ] = scale² H."""
        raise NotImplementedError
