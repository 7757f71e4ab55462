"""Sums of per-sample gradients, each with a weight that depends on its norm."""

from collections.abc import Callable

import torch
from torch import Tensor

from curvext._engine.base.cache import on_device
from curvext._engine.forms.base import Dense, Form
from curvext._engine.forms.kernels.memory import allocate
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, Reduction


class HeldGradients(Reduction):
    """The gradients, for a sum whose weights are known only when all parameters are done.

    They are held as factors or as they are, whichever is smaller.
    """

    takes_one_column = is_linear = True
    form: Form | None = None
    jointly: tuple[Tensor, list[int], dict[int, Tensor]] | None = None  # Gradients, their parameters, and the sums.

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        # Half-precision factors take two more products to be weighed, which is worth some memory.
        room = form.n * form.size * self.dtype.itemsize / (2 if form.is_quick_to_multiply else 1)
        is_held = isinstance(form, Dense) or (not form.calls_nodes and form.held < room)
        self.form = form if is_held else None
        return is_held

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        if self.form is None and samples.stop - samples.start == self.n and not self.scratch.holds(block):
            self.form = Dense(block)
            return
        self.form = self.form or Dense(allocate((1, self.n, *self.shape), block.dtype, block.device))
        self.form.values[:, samples] = block  # type: ignore[attr-defined]

    def result(self) -> "HeldGradients":
        return self

    def weighted_total(self, weights: Tensor, drops_zeros: bool = False) -> Tensor:
        """Return Σₙ wₙ gₙ, and let go of the form. The weights are `[N]`, or a row for each parameter."""
        if self.form is not None:
            own = weights if weights.ndim == 1 else weights[self.index]
            self.value, self.form = weighted_total(self.form, own, drops_zeros, self), None
        elif self.jointly is not None:
            gradients, indices, totals = self.jointly
            if not totals:
                weights = weights if weights.ndim == 1 else weights[on_device(indices, weights.device)]
                weights = weights.to(gradients)[..., None]
                sums = weights.mT @ (gradients.where(weights != 0, 0) if drops_zeros else gradients)
                totals.update(zip(indices, sums.view(-1, *self.shape).unbind()))
            self.value, self.jointly = totals[self.index], None
        return super().result()


class WeightedTotal(Reduction):
    """Σₙ wₙ gₙ, for weights that `weigh` can give as soon as this parameter's norms are known."""

    takes_one_column = is_linear = True

    def __init__(
        self, accumulator: Accumulator, weigh: Callable[[int], Tensor], drops_zeros: Callable[[], bool]
    ) -> None:
        super().__init__(accumulator)
        self._weigh, self._drops_zeros = weigh, drops_zeros

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        return True

    def after(self, form: Form) -> None:
        self.value = weighted_total(form, self._weigh(self.index), self._drops_zeros(), self)


def weighted_total(form: Form, weights: Tensor, drops_zeros: bool, reduction: Reduction) -> Tensor:
    """With `drops_zeros`, a sample of weight zero adds nothing even if its gradient is not finite."""
    if weights.device != form.device:
        weights = weights.to(form.device)
    if drops_zeros:
        form = form.only(weights != 0)
    # Where positions cancel, only the gradients whose norms were measured are known to keep the bound.
    if reduction.index not in reduction.state.cancelling and (total := form.total(weights)) is not None:
        return total
    total = reduction.zeros(*form.shape)
    for _, samples, block in form.blocks(reduction.scratch):
        total = total + torch.tensordot(weights[samples].to(block.dtype), block[0], 1)
    return total
