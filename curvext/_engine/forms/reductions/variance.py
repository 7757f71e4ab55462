"""The variance of per-sample gradients."""

from functools import partial
from math import prod

import torch
from torch import Tensor

from curvext._engine.base.torch.state import is_tracing
from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.indexed import Indexed
from curvext._engine.forms.kernels.matmul import products_are_rounded
from curvext._engine.forms.kernels.squares import squares
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, Reduction
from curvext._engine.forms.reductions.statistics import Squares, Total


class VarianceReduction(Reduction):
    """The variance of gₙ over n.

    Σ|g|²/N − |ḡ|² is quickest on a CPU and for forms whose squares factor, and is taken unless it loses too many
    digits. Otherwise each block gives its own variance and mean in one reading, and those are merged.
    """

    takes_one_column = takes_rows = True

    def __init__(self, accumulator: Accumulator) -> None:
        super().__init__(accumulator)
        self._total, self._squares = accumulator.need((Total, ())), Squares(accumulator)
        self._mean: Tensor | None = None

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        factors = isinstance(form, Indexed) or (isinstance(form, Outer) and form.positions == 1)
        is_checkable = self.state.can_look(form) and not is_tracing() and not products_are_rounded()
        is_large = form.device.type == "cpu" and not isinstance(form, Dense)
        by_sums = is_checkable and (factors or is_large) and not self.parameter.is_complex()
        self._total.is_given = not by_sums
        return by_sums and self._squares.add_form(form, place)

    def add_rows(self, block: Tensor, rows: slice, place: ColumnRange) -> None:
        if self.value is None or self._mean is None:
            self.value, self._mean = block.real.new_empty(self.shape), block.new_empty(self.shape)
        self.value[rows], self._mean[rows] = torch.var_mean(block[0], 0, correction=0)

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        if not self._total.is_given:
            self._squares.add_block(block, columns, samples, place)
        elif self.value is None or self._mean is None:
            self.value, self._mean = _variance_and_mean(block[0])
        else:
            (variance, mean), share = _variance_and_mean(block[0]), block.shape[1] / samples.stop
            shift = mean - self._mean
            self.value = self.value.lerp(variance, share).add(squares(shift), alpha=share * (1 - share))
            self._mean = self._mean.add(shift, alpha=share)

    def after(self, form: Form) -> None:
        if self._mean is not None:
            self._total.value, self._mean = self._mean * self.n, None
        if self._total.is_given or self.n == 1 or not prod(self.shape):
            return
        total, least = self._total.result(), torch.finfo(self.dtype).eps ** 0.5  # Of the variance, as a share of ḡ².
        margin = self._squares.mean().addcmul_(total, total, value=-(1 + least) / self.n**2)
        loses_digits = margin.detach().min() < 0
        self.value = margin.addcmul_(total, total, value=least / self.n**2)
        self._squares.value = self._squares.pending = None
        # By the time that a device is asked, autograd may have added to the total, which it was given.
        self.state.redo_if(loses_digits, partial(self._by_deviations, form, None if total.is_cpu else total / self.n))

    def _by_deviations(self, form: Form, mean: Tensor | None) -> None:
        self.value, mean = None, self._total.result() / self.n if mean is None else mean
        for *_, block in form.blocks(self.scratch):
            self.accumulate((block - mean).square().sum((0, 1)) / self.n)


def _variance_and_mean(gradients: Tensor) -> tuple[Tensor, Tensor]:
    if gradients.is_cpu or not gradients.numel():  # There `var_mean` is slow.
        mean = gradients.mean(0)
        return squares(gradients - mean).mean(0), mean
    return torch.var_mean(gradients, 0, correction=0)


class Powers(Reduction):
    """Σₙ gₙ or Σₙ |gₙ|² in float64, in which a difference of the two keeps the digits of float32."""

    takes_one_column = is_linear = True

    def __init__(self, accumulator: Accumulator, exponent: int) -> None:
        super().__init__(accumulator)
        self._exact, self._exponent = torch.promote_types(self.dtype, torch.float64), exponent
        self.dtype = self._exact if exponent == 1 else torch.float64

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        block = block.to(self._exact)
        self.accumulate((block if self._exponent == 1 else squares(block)).sum((0, 1)))
