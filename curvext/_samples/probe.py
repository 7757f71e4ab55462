"""Finding an operation's layout by experiment: change some samples' cotangents and see what changes."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations, count, islice
from math import comb, prod

import numpy as np
import torch
from torch import Tensor

from curvext._samples.owners import NOBODY, Owners, reshaped, tidy
from curvext._sweep.ops import LiveOp, Shape
from curvext._sweep.sweep import pull
from curvext._torch import kinds
from curvext._torch.checkpoints import Reading

_MIXED = -2


def probe(op: LiveOp, outputs: Sequence[Owners | None], slots: Sequence[int], n: int) -> list[Owners | None]:
    """Return the layout of each slot, given those of the outputs. None means that samples meet there."""
    # An outcome is reused only if nothing that the key leaves out could change it.
    if not op.ignores_values or None in op.inputs or op.kind == kinds.AS_STRIDED:
        return _confirm_unchanged(op, outputs, slots) or _experiment(op, outputs, slots, n)
    options = tuple(op.options.values())
    shapes = (*op.shapes, *(edge.shape for edge in op.inputs if edge))
    outcome = _outcome_cell((op.kind, options, shapes, tuple(outputs), tuple(slots), n))
    if not outcome:
        outcome += _experiment(op, outputs, slots, n)
    return outcome


@lru_cache(maxsize=1024)
def _outcome_cell(key: tuple) -> list[Owners | None]:
    return []


def telling_scales(labels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a scale for each label, such that any two labels differ in some round.

    The scales are signed powers of two, so scaling commutes exactly with a linear map that keeps labels apart.
    """
    for shift in range(0, max(int(labels.max()), 1).bit_length(), 4):
        digits = labels >> shift & 15
        yield (1 - 2 * (digits & 1)) * 2.0 ** ((digits >> 1) - 4)


def _noise(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return one column of numbers in [1, 2). They repeat with a prime period, since drawing is slow."""
    generator = torch.Generator(device).manual_seed(0)  # The user's random stream is not ours to advance.
    period = torch.rand(8191, dtype=dtype, device=device, generator=generator).add_(1)
    return period.repeat(prod(shape) // len(period) + 1)[: prod(shape)].view(1, *shape)


@torch.no_grad()
def _confirm_unchanged(
    op: LiveOp, outputs: Sequence[Owners | None], slots: Sequence[int]
) -> list[Owners | None] | None:
    """Return the layouts if the samples simply keep their places, which takes few calls to show."""
    owners, shapes = outputs[0], [op.input(slot).shape for slot in slots]
    if len(outputs) > 1 or not owners or owners.ids.min() == NOBODY or {prod(s) for s in shapes} != {prod(op.shape)}:
        return None
    guesses = [reshaped(owners, op.shape, shape) for shape in shapes]
    noise = _noise(op.shape, op.dtypes[0], op.device)
    with Reading():
        plain = pull(op, [noise], slots)
        for scales in zip(*(telling_scales(layout.ids) for layout in (owners, *guesses))):
            outer, *inner = (torch.tensor(scale).to(noise.real) for scale in scales)
            for before, after, scale in zip(plain, pull(op, [noise * outer], slots), inner):
                if before is None or after is None or not torch.equal(before * scale.to(before), after):
                    return None
    return list(guesses)


@lru_cache(maxsize=16)
def _codes(n: int) -> tuple[np.ndarray, np.ndarray]:
    """Return who takes part in each round, `[rounds, n + 1]`, and the owner that each set of rounds reveals.

    All samples take part in equally many rounds, so an element that two of them reach shows in too many.
    """
    rounds = next(k for k in count(2) if comb(k, k // 2) >= n)
    takes_part = np.zeros((rounds, n + 1), bool)  # The last column stands for nobody.
    owner = np.full(2**rounds, _MIXED, np.int32)
    owner[0] = NOBODY
    for sample, chosen in enumerate(islice(combinations(range(rounds), rounds // 2), n)):
        takes_part[chosen, sample] = True
        owner[sum(1 << k for k in chosen)] = sample
    return takes_part, owner


@torch.no_grad()
def _experiment(op: LiveOp, outputs: Sequence[Owners | None], slots: Sequence[int], n: int) -> list[Owners | None]:
    """Zero the cotangents of some samples in each round, and see which elements turn to zero."""
    takes_part, owner = _codes(n)
    noise = [_noise(s, t, op.device) if layout else None for layout, s, t in zip(outputs, op.shapes, op.dtypes)]
    seen = [torch.zeros(op.input(slot).shape, dtype=torch.int32, device=op.device) for slot in slots]
    with Reading():
        for k, active in enumerate(takes_part):
            masked = [
                None if layout is None or z is None else z * torch.tensor(active[layout.ids], device=op.device)
                for layout, z in zip(outputs, noise)
            ]
            for rounds, cotangent in zip(seen, pull(op, masked, slots)):
                if cotangent is not None:
                    rounds.add_(cotangent[0].abs() > 0, alpha=1 << k)  # NaN, from 0 · inf, is not a signal.
    found = [Owners(np.asarray(owner[Owners(rounds.cpu().numpy()).ids])) for rounds in seen]
    return [None if layout.ids.min() == _MIXED else tidy(layout, n) for layout in found]
