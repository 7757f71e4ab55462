"""Refusing a value that has left torch after the model, and may have come back into the losses.

Nothing can follow it through Python or NumPy. So what joins the losses after such a reading is under suspicion.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from curvext._engine import UnsupportedError, tree_leaves

READS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__float__, Tensor.__int__, Tensor.__index__}
_PICKS_A_SAMPLE = re.compile("__getitem__|unbind|select|argmax|argmin")
_TAKES_A_TARGET = re.compile(r"\w+_loss|\w*cross_entropy\w*|kl_div|sub")
_VALUES = Tensor, np.ndarray, float, np.floating
_LONGEST_CHOSEN = 8  # Characters of a number that a user may have typed, and that a reading equals by chance.

Suspect = float | None  # None for what is known to be unsafe, while a number is unsafe only if it changes.


class Readings:
    """What has been read of the outputs of one forward pass."""

    def __init__(self) -> None:
        self._numbers: set[float] = set()
        self._has_rows = False

    def note(self, tensor: Tensor, made_by: Callable | None) -> None:
        self._has_rows |= tensor.numel() > 1 or _is_named(made_by, _PICKS_A_SAMPLE)
        if tensor.numel() == 1:
            self._numbers.add(tensor.item())

    def suspects(self, func: Callable, args: tuple, kwargs: dict, is_taped: Callable[[Any], object]) -> list[Suspect]:
        """Return the arguments of a call that may have been made of the readings."""
        if not (self._numbers or self._has_rows):
            return []
        given: list = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _VALUES)]
        targets = set(map(id, _targets(func, args, kwargs)))
        found: list[Suspect] = [None for value in _indices(func, args) if self._has_rows and type(value) is list]
        for value in (value for value in given if not (id(value) in targets or is_taped(value) or _is_weight(value))):
            if not getattr(value, "ndim", 0):
                number = value.item() if hasattr(value, "ndim") else value
                found.append(None if number in self._numbers and len(repr(number)) > _LONGEST_CHOSEN else number)
            elif self._has_rows:
                found.append(None)
        return found


def _is_named(func: Callable | None, names: re.Pattern) -> bool:
    return bool(names.fullmatch(getattr(func, "__name__", "")))


def _targets(func: Callable, args: tuple, kwargs: dict) -> list:
    """Scripts often collect predictions before they compare them with the targets. Classes' weights go with those."""
    pair = [value for value in args[:2] if isinstance(value, Tensor)]
    if len(pair) < 2 or not _is_named(func, _TAKES_A_TARGET):
        return []
    if func.__name__ == "sub":
        return pair if pair[0].shape == pair[1].shape else []
    return [*pair, *(value for value in kwargs.values() if getattr(value, "ndim", 0) == 1 < pair[0].ndim)]


def _is_weight(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or getattr(value, "requires_grad", False)


def _indices(func: Callable, args: tuple) -> tuple:
    if func not in (Tensor.__getitem__, Tensor.__setitem__):
        return ()
    return args[1] if type(args[1]) is tuple else args[1:2]


class SuspectHistory:
    """The numbers that have followed a reading, in each form of code."""

    def __init__(self) -> None:
        self._last: dict[tuple[Callable, ...], list[Suspect]] = {}

    def require_harmless(self, calls: Sequence[tuple[Callable, list[Suspect]]]) -> None:
        form, values = tuple(func for func, _ in calls), [value for _, suspects in calls for value in suspects]
        if None in values or repr(self._last.setdefault(form, values)) != repr(values):  # A NaN is no change.
            raise UnsupportedError(
                "Values of the model's outputs left torch, as by .item(), .tolist() or .numpy(), and what joined the "
                "losses afterwards may have been made of them, so one sample could change the others' gradients. If "
                "you only log them, read them once the losses are complete. Else compute with .detach() and torch's "
                "own operations, or inside the model's forward, where the engine can test it."
            )
