"""A batch of no samples, from a collate function that may not take an empty list."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from curvext._engine import UnsupportedError


def empty_batch(sample: Any, collate: Callable[[list], Any]) -> Any:
    """Collate a sample once and twice, and go one step back: whatever grows with the samples loses this one."""
    one, two = (collate([copy.deepcopy(sample) for _ in range(count)]) for count in (1, 2))
    if (empty := _without_sample(one, two)) is one:
        raise UnsupportedError(
            "The batch is empty, but no part of what collate_fn returns grows with the samples, so there is no empty "
            "piece to give. Return tensors or lists with an entry for each sample."
        )
    return empty


def _without_sample(one: Any, two: Any) -> Any:
    """Return `one` itself if nothing in it grows."""
    if isinstance(one, Tensor | np.ndarray):
        kept = tuple(slice(max(0, 2 * a - b)) for a, b in zip(one.shape, two.shape))
        return one if one.shape == two.shape else one[kept]
    if isinstance(one, list | tuple):
        items = list(map(_without_sample, one, two))[: max(0, 2 * len(one) - len(two))]
        if len(items) == len(one) and all(new is old for new, old in zip(items, one)):
            return one
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    if isinstance(one, dict) and (changes := _changes(one, two)):
        one = copy.copy(one)
        for key, value in changes.items():
            one[key] = value
        return one
    if type(one) is int and (one, two) == (1, 2):
        return 0
    if one is not two and hasattr(one, "__dict__") and (changes := _changes(vars(one), vars(two))):
        one = copy.copy(one)
        vars(one).update(changes)
    return one


def _changes(one: Mapping, two: Mapping) -> dict:
    return {key: new for key, old in one.items() if (new := _without_sample(old, two[key])) is not old}
