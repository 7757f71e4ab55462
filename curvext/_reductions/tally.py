"""All that is wanted of one parameter's forms, computed so that each block is produced once."""

from math import prod
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from curvext._forms.base import Form
from curvext._kernels.memory import Scratch, allocate

R = TypeVar("R", bound="Reduction")


class Place(NamedTuple):
    """Where a form's columns stand among all that a source sends, and the sign of their squares."""

    offset: int = 0
    sign: int = 1


class Tally:
    """The reductions of one source for one parameter."""

    def __init__(self, parameter: Tensor, n: int, scratch: Scratch, is_layer_weight: bool = True) -> None:
        self.parameter, self.n, self.scratch = parameter, n, scratch
        self.is_layer_weight = is_layer_weight  # Whether outer products are to be expected. For estimating sizes.
        self.shape, self.device = tuple(parameter.shape), parameter.device
        self.dtype = torch.promote_types(parameter.dtype, torch.float32)
        self.reductions: dict[tuple, Reduction] = {}
        self.deferred: list[tuple[Form, Place]] = []

    def need(self, kind: type[R], *options: Any) -> R:
        """Return the reduction, which is shared with whoever else needs it."""
        if (kind, options) not in self.reductions:
            self.reductions[kind, options] = kind(self, *options)
        self.reductions[kind, options].users += 1
        return self.reductions[kind, options]  # type: ignore[return-value]

    def add(self, form: Form, place: Place) -> None:
        reductions = self.reductions.values()
        streaming = [r for r in reductions if not r.rides_along and not r.shortcut(form, place)]
        streaming += [r for r in reductions if r.rides_along and (streaming or not r.shortcut(form, place))]
        if streaming:
            for columns, samples, block in form.blocks(self.scratch):
                for reduction in streaming:
                    reduction.absorb(block, columns, samples, place)
        for reduction in reductions:
            reduction.after(form)

    def catch_up(self) -> None:
        while self.deferred:
            self.add(*self.deferred.pop())


class Reduction:
    """One statistic of the forms that reach a parameter. If none does, it is the statistic of zeros."""

    takes_one_column = False  # True if it is defined for the gradient alone.
    remark = ""  # A warning about the result, with {} for the names of the parameters that it holds for.
    users = 0  # How often it has been asked for.
    lacks_inputs = False  # True while even a form of zeros would change its result.
    rides_along = False  # True if it is cheaper from blocks, when those are produced anyway.

    def __init__(self, tally: Tally) -> None:
        # Not the tally itself: a cycle would keep results alive until the next garbage collection.
        self.parameter, self.n, self.scratch = tally.parameter, tally.n, tally.scratch
        self.shape, self.dtype, self.device = tally.shape, tally.dtype, tally.device
        self.result_shape = self.shape
        self.value: Tensor | None = None

    @property
    def bytes(self) -> int:
        return prod(self.result_shape) * self.dtype.itemsize

    def shortcut(self, form: Form, place: Place) -> bool:
        """Take the form in whole and return True, or return False to be given its blocks."""
        return False

    def absorb(self, block: Tensor, columns: slice, samples: slice, place: Place) -> None:
        raise NotImplementedError

    def after(self, form: Form) -> None:
        """Called when all reductions of the tally have taken the form in."""

    def result(self) -> Any:
        if self.value is None:
            return self.zeros(*self.result_shape)
        if self.value.dtype != self.dtype or not self.value.is_contiguous():
            self.value = allocate(self.result_shape, self.dtype, self.device).copy_(self.value)
        return self.value

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def accumulate(self, value: Tensor, sign: int = 1) -> None:
        """Add a tensor that nobody else holds."""
        if self.value is None:
            self.value = value if sign > 0 else -value
        else:
            self.value.add_(value, alpha=sign)
