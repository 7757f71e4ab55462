"""Finding an operation's layout by experiment: zero some samples' cotangents and see what turns to zero."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations, count, islice
from math import comb

import numpy as np
import torch

from curvext._graph import kinds
from curvext._graph.checkpoints import Reading
from curvext._graph.ops import Op, attribute_names
from curvext._graph.sweep import pull
from curvext._samples.owners import NOBODY, Owners, filled

_MIXED = -2


def probe(op: Op, outputs: Sequence[Owners | None], slots: Sequence[int], n: int) -> list[Owners | None]:
    """Return the layout of each slot, given those of the outputs. None means that samples meet there."""
    # An outcome is reused only if nothing that the key leaves out could change it.
    if not op.ignores_values or None in op.inputs or op.kind == kinds.AS_STRIDED:
        return _experiment(op, outputs, slots, n)
    options = tuple(getattr(op.node, name) for name in attribute_names(type(op.node), "_saved_"))
    shapes = (*op.shapes, *(edge.shape for edge in op.inputs if edge))
    outcome = _outcome_cell((op.kind, options, shapes, tuple(outputs), tuple(slots), n))
    if not outcome:
        outcome += _experiment(op, outputs, slots, n)
    return outcome


@lru_cache(maxsize=1024)
def _outcome_cell(key: tuple) -> list[Owners | None]:
    return []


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
def _experiment(op: Op, outputs: Sequence[Owners | None], slots: Sequence[int], n: int) -> list[Owners | None]:
    takes_part, owner = _codes(n)
    generator = torch.Generator(op.device).manual_seed(0)  # The user's random stream is not ours to advance.
    noise = [
        layout and torch.rand(1, *shape, dtype=dtype, device=op.device, generator=generator).add_(1)
        for layout, shape, dtype in zip(outputs, op.shapes, op.dtypes)
    ]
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
    found = [Owners(np.asarray(owner[rounds.cpu().numpy()])) for rounds in seen]
    return [None if layout.ids.min() == _MIXED else _tidy(layout, n) for layout in found]


def _tidy(layout: Owners, n: int) -> Owners:
    # With a sample absent, the unowned elements are probably that sample's.
    return filled(layout) if len(layout.present) == n else layout
