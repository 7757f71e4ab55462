"""Options that several extensions and tools take."""

from collections.abc import Iterable
from numbers import Integral
from operator import index

from torch import Tensor

from curvext._engine.base.errors import InputError


def positive_integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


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
