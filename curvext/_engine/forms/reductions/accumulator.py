"""All that is wanted of one parameter's forms, computed so that each block is produced once."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from curvext._engine.base.torch.tensors import wide
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.memory import Scratch, allocate, chunk_size, even_spans

Request = tuple[type["Reduction"], tuple]  # A kind of reduction, and its options.


class ColumnRange(NamedTuple):
    """Where a form's columns stand among all that a source sends, and the sign of their squares."""

    offset: int = 0
    sign: int = 1


class PassState:
    """What the accumulators of one pass share: the number of samples, buffers, and checks of digits.

    A quick formula may lose digits, which only its values show. A CPU looks at once. On a device that would stall
    each layer, so all checks are made in one read at the end, if the forms may be held so long.
    """

    def __init__(self, n: int, name_of: Callable[[int], str], device: torch.device | None = None) -> None:
        self.device = device  # Where the work is done, if parameters are kept elsewhere.
        self.n, self.name_of, self.scratch, self.may_wait = n, name_of, Scratch(), False
        self.has_open_checks = False
        self.cancelling: set[int] = set()  # Parameters whose positions cancel, so that shortcuts would lose digits.
        self._checks: dict[torch.device, list[tuple[Tensor, Callable[[], None]]]] = defaultdict(list)

    def can_look(self, form: Form) -> bool:
        return form.device.type == "cpu" or (self.may_wait and not form.calls_nodes)

    def redo_if(self, flag: Tensor, redo: Callable[[], None]) -> None:
        if not flag.is_cpu:
            self._checks[flag.device].append((flag, redo))
            self.has_open_checks = True
        elif flag:
            redo()

    def run_checks(self) -> None:
        while self._checks:
            flags, redos = zip(*self._checks.popitem()[1])
            for is_set, redo in zip(torch.stack(flags).tolist(), redos):
                if is_set:
                    redo()


class Accumulator:
    """The reductions of one source for one parameter, which has `index` in the pass."""

    def __init__(self, parameter: Tensor, state: PassState, index: int) -> None:
        self.parameter, self.state, self.index, self.shape = parameter, state, index, tuple(parameter.shape)
        self.dtype = wide(parameter.dtype)
        self.reductions: dict[Request, Reduction] = {}
        self.deferred: list[tuple[Form, ColumnRange]] = []

    def need(self, request: Request) -> Any:
        """Return the reduction, which is shared with whoever else needs it."""
        if (reduction := self.reductions.get(request)) is None:
            reduction = self.reductions[request] = request[0](self, *request[1])
        reduction.users += 1
        return reduction

    def add(self, form: Form, place: ColumnRange, guest: "Reduction | None" = None) -> None:
        """`guest` gets the blocks too, if any are produced."""
        reductions = self.reductions.values()
        streaming = [r for r in reductions if not r.prefers_blocks and not r.add_form(form, place)]
        if len(streaming) < len(reductions):
            streaming += [r for r in reductions if r.prefers_blocks and (streaming or not r.add_form(form, place))]
        if streaming:
            stream(form, place, [*streaming, guest] if guest else streaming, self.state.scratch)
        for reduction in reductions:
            reduction.after(form)

    def catch_up(self) -> None:
        while self.deferred:
            self.add(*self.deferred.pop())


def stream(form: Form, place: ColumnRange, reductions: Sequence["Reduction"], scratch: Scratch) -> None:
    # A device would read and write a running sum for each block, so a sum over samples goes by rows of the matrix.
    most = 2 * chunk_size(form.device) // max(form.columns * form.n * form.shape[-1], 1) if len(form.shape) == 2 else 0
    if form.device.type != "cpu" and 0 < most < form.shape[0] and all(r.takes_rows for r in reductions):
        for rows in even_spans(form.shape[0], most):
            if (part := form.rows(rows)) is None:
                break
            block = part.block(slice(0, form.columns), slice(0, form.n), scratch)
            for reduction in reductions:
                reduction.add_rows(block, rows, place)
        else:
            return
    for columns, samples, block in form.blocks(scratch):
        for reduction in reductions:
            reduction.add_block(block, columns, samples, place)


class Reduction:
    """One statistic of the forms that reach a parameter. If none does, it is the statistic of zeros."""

    takes_one_column = False  # True if it is defined for the gradient alone.
    remark = ""  # A warning about the result, with {} for the names of the parameters that it holds for.
    users = 0  # How often it has been asked for.
    lacks_inputs = False  # True while even a form of zeros would change its result.
    prefers_blocks = False  # True if it is cheaper from blocks, when those are produced anyway.
    is_linear = False  # True if it is complex for a complex parameter.
    takes_rows = False  # True if it has `add_rows`.
    value: Tensor | None = None

    def __init__(self, accumulator: Accumulator) -> None:
        # Not the accumulator itself: a cycle would keep results alive until the next garbage collection.
        self.parameter, self.state, self.index = accumulator.parameter, accumulator.state, accumulator.index
        self.n, self.dtype = accumulator.state.n, accumulator.dtype
        if self.dtype.is_complex and not self.is_linear:
            self.dtype = self.dtype.to_real()
        self.result_shape = self.shape = accumulator.shape

    @property
    def device(self) -> torch.device:
        return self.state.device or self.parameter.device

    @property
    def scratch(self) -> Scratch:
        return self.state.scratch

    @property
    def bytes(self) -> int:
        return prod(self.result_shape) * self.dtype.itemsize

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        """Take the form in whole and return True, or return False to be given its blocks."""
        return False

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        raise NotImplementedError

    def add_rows(self, block: Tensor, rows: slice, place: ColumnRange) -> None:
        """Take some rows of a matrix, for all columns and samples."""
        raise NotImplementedError

    def rows_of_value(self, rows: slice) -> Tensor:
        if self.value is None:
            self.value = self.zeros(*self.shape)
        return self.value[rows]

    def after(self, form: Form) -> None:
        """Called when all reductions of the accumulator have taken the form in."""

    def result(self) -> Any:
        if self.value is None:
            return self.zeros(*self.result_shape)
        if self.value.dtype != self.dtype or not self.value.is_contiguous():
            self.value = allocate(self.result_shape, self.dtype, self.device).copy_(self.value)
        return self.value

    def taken(self) -> Tensor:
        """Return the result so far, and start again from zero."""
        result, self.value = self.result(), None
        return result

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.dtype, device=self.device)

    def accumulate(self, value: Tensor, sign: int = 1) -> None:
        """Add a tensor that nobody else holds."""
        if self.value is None:
            self.value = value if sign > 0 else -value
        else:
            self.value.add_(value, alpha=sign)
