"""Options that several extensions take."""

from collections.abc import Iterable
from numbers import Integral
from operator import index

from curvext._engine.objective import require_predictions
from curvext._engine.run import Extension, Run
from curvext._engine.sources import ExactRoot, SampledRoot, Source
from curvext._errors import InputError


def positive_integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return int(value)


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


class GaussNewton(Extension):
    """An extension of the Gauss-Newton matrix, from the exact root of H unless it has `mc_samples`."""

    def _root(self, run: Run) -> Source:
        require_predictions(run.plan.graph, run.plan.cut)
        count = getattr(self, "mc_samples", None)
        return ExactRoot() if count is None else SampledRoot(count)
