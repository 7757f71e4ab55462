"""Options that several extensions and tools take."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from operator import index

from torch import Tensor

from curvext._engine.base.errors import InputError


def positive_integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


def positive_number(name: str, value: float) -> float:
    if not _is_number(value) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def non_negative_number(name: str, value: float) -> float:
    if not _is_number(value) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number, zero or more, not {value!r}.")
    return float(value)


def fraction(name: str, value: float) -> float:
    if not _is_number(value) or not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and less than 1, not {value!r}.")
    return float(value)


def _is_number(value: object) -> bool:
    """Of Python or NumPy, or a tensor with one entry."""
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real) and not isinstance(value, bool)


def relative_tolerance(tol: float | None) -> float | None:
    if tol is not None and not 0 < tol < 1:
        raise ValueError(f"`tol` is a relative residual, between 0 and 1, got {tol}.")
    return tol and float(tol)


def sample_indices(subsampling: Iterable[int] | None) -> list[int] | None:
    if subsampling is None:
        return None
    try:
        items = list(subsampling.tolist() if hasattr(subsampling, "tolist") else subsampling)
        if not any(isinstance(item, bool) for item in items):
            return [index(item) for item in items]
    except TypeError:
        pass
    raise TypeError(f"subsampling takes a list of sample indices, such as [0, 3], not {subsampling!r}.")


def chosen_samples(subsampling: list[int] | None, n: int) -> tuple[int, ...] | None:
    if subsampling is None:
        return None
    if outside := [i for i in subsampling if not -n <= i < n]:
        raise InputError(
            f"The subsampling index {outside[0]} is out of range for a batch of {n} samples. Use indices below {n}."
        )
    return tuple(i % n for i in subsampling)


def picked(rows: Tensor, subsampling: list[int] | None) -> Tensor:
    return rows if subsampling is None else rows[subsampling]
