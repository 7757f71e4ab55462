"""Telling N samples apart in about log N rounds of an experiment."""

from itertools import combinations, count, islice
from math import comb, prod

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import cached
from curvext._engine.graph.ops import Shape
from curvext._engine.samples.owners import NOBODY, Owners

_MIXED = -2


class Code:
    """All samples take part in equally many rounds, so an element that two of them reach shows in too many.

    Attributes:
        takes_part: `[rounds, n + 1]`. The last column stands for nobody.
    """

    def __init__(self, n: int) -> None:
        self.takes_part, self._owner = _tables(n)
        self.rounds = len(self.takes_part)

    def decode(self, seen: Tensor) -> Owners | None:
        """Return the layout, given a bit for each round in which an element showed. None means that samples meet."""
        ids = np.asarray(self._owner[Owners(seen.cpu().numpy()).ids])
        return None if ids.min() == _MIXED else Owners(ids)


@cached
def _tables(n: int) -> tuple[np.ndarray, np.ndarray]:
    rounds = next(k for k in count(2) if comb(k, k // 2) >= n)
    takes_part = np.zeros((rounds, n + 1), bool)
    owner = np.full(2**rounds, _MIXED, np.int32)
    owner[0] = NOBODY
    for sample, chosen in enumerate(islice(combinations(range(rounds), rounds // 2), n)):
        takes_part[chosen, sample] = True
        owner[sum(1 << k for k in chosen)] = sample
    return takes_part, owner


@cached
def telling_scales(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return `[rounds, count + 1]`: scales such that any two labels differ in some round. Nobody's is zero.

    The scales are signed powers of two, so scaling commutes exactly with a linear map that keeps labels apart.
    """
    digits = np.arange(count) >> np.arange(0, max(count - 1, 1).bit_length(), 4)[:, None] & 15
    scales = (1 - 2 * (digits & 1)) * 2.0 ** ((digits >> 1) - 4)
    return torch.tensor(np.pad(scales, ((0, 0), (0, 1))), dtype=dtype, device=device)


def noise(shape: Shape, dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    """Return numbers in [1, 2), not from the user's generator. They repeat with a prime period: drawing is slow."""
    period = _period(dtype, device, seed)
    return period.repeat(prod(shape) // len(period) + 1)[: prod(shape)].view(shape)


@cached
def _period(dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    draws = np.random.default_rng(seed).uniform(1, 2, (2, 8191))
    return torch.tensor(draws[0] + 1j * draws[1] if dtype.is_complex else draws[0], dtype=dtype, device=device)
