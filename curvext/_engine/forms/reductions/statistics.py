"""Statistics of per-sample gradients g, each by a form's shortcut or else block by block."""

from collections.abc import Collection, Sequence
from functools import partial
from math import prod

import torch
from torch import Tensor

from curvext._engine.base.cache import on_device
from curvext._engine.base.torch.tensors import as_real
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.matmul import products_are_rounded
from curvext._engine.forms.kernels.memory import Scratch, allocate, clone, library_chunk_size, output, spans
from curvext._engine.forms.kernels.squares import squared_lengths, squares, sum_of_squares
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, Reduction, stream

_MOST_CANCELLATION = 2**7  # Of a squared norm, which then keeps five digits in float32.
_TILE = 2**25  # Elements of the gradients that are multiplied at once. Two tiles are held.
_LARGE = 2**15  # From this size on, a call per gradient beats one call on a block with its temporary.


def _cancel(norms: Tensor, scales: Tensor) -> Tensor:
    return ((2 if products_are_rounded() else _MOST_CANCELLATION) * norms < scales).any()


def _single_gradients(block: Tensor) -> Sequence[Tensor]:
    """Return the gradients of a block if they are best taken one by one, and else none."""
    if block.shape[:2] == (1, 1):
        return [block[0, 0]]
    return block.flatten(0, 1).unbind() if block.is_cpu and prod(block.shape[2:]) >= _LARGE else ()


class Total(Reduction):
    """Σₙ gₙ."""

    prefers_blocks = takes_one_column = takes_rows = is_linear = True
    is_given = False  # Whether another reduction finds it on its way, and sets `value`.

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        self.value = None if self.is_given else form.total()
        return self.is_given or self.value is not None

    def add_rows(self, block: Tensor, rows: slice, place: ColumnRange) -> None:
        if not self.is_given:
            self.rows_of_value(rows).add_(block.sum((0, 1)))

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        if self.is_given:
            return
        gradients = _single_gradients(block)
        for gradient in gradients:
            self.accumulate(clone(gradient) if self.value is None else gradient)
        if not gradients:
            self.accumulate(block.sum((0, 1)))


class Norms(Reduction):
    """‖gₙ‖²."""

    takes_one_column = True

    def __init__(self, accumulator: Accumulator) -> None:
        super().__init__(accumulator)
        self.result_shape = (self.n,)

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        self.value = form.norms()
        if self.value is None and self.state.can_look(form) and (found := form.norms_by_grams()):
            self.value, scale = found
            self.state.redo_if(_cancel(self.value, scale), partial(self._by_blocks, form))
        return self.value is not None

    def _by_blocks(self, form: Form) -> None:
        self.value = None
        self.state.cancelling.add(self.index)
        stream(form, ColumnRange(), [self], self.scratch)

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        rows = as_real(block).reshape(samples.stop - samples.start, -1 if block.numel() else 0)
        norms = rows[0].dot(rows[0]) if rows.shape[0] == 1 < self.n and rows.is_cpu else squared_lengths(rows)
        if rows.shape[0] == self.n:
            self.value = norms
        else:
            self.value = self.zeros(self.n) if self.value is None else self.value
            self.value[samples] = norms


class Dots(Reduction):
    """gₙ·gₘ."""

    takes_one_column = True

    def __init__(self, accumulator: Accumulator) -> None:
        super().__init__(accumulator)
        self.result_shape = (self.n, self.n)

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        dots, scale = form.dots() or (None, None)
        if dots is None or (scale is not None and not self.state.can_look(form)):
            self._by_tiles(form)
            return True
        self.value = dots
        if scale is not None:
            self.state.redo_if(_cancel(dots.diagonal(), scale), partial(self._by_tiles, form))
        return True

    def _by_tiles(self, form: Form) -> None:
        """Hold two tiles of samples at a time, so that memory does not grow with the batch."""
        dots, other_scratch = self.zeros(self.n, self.n), Scratch()
        tiles = list(spans(self.n, _TILE // max(form.footprint, 1)))
        for i, tile in enumerate(tiles):
            held = as_real(form.block(slice(0, 1), tile, self.scratch)).reshape(tile.stop - tile.start, -1)
            dots[tile, tile] = held @ held.T
            for other in tiles[i + 1 :]:
                products = held @ as_real(form.block(slice(0, 1), other, other_scratch)).reshape(-1, held.shape[1]).T
                dots[tile, other], dots[other, tile] = products, products.T
        self.value = dots


class _SumOverColumns(Reduction):
    """Without positions, squares factor as Σᵥ (s aᵀ)² = (Σᵥ s²)(a²)ᵀ, so all columns share one product."""

    pending: Outer | None = None

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        if isinstance(form, Outer) and form.positions == 1:
            outputs = squares(form.outputs) if form.columns == 1 else squares(form.outputs).sum(0, keepdim=True)
            if self.pending is None:
                self.pending = form.like(outputs if place.sign > 0 else -outputs, squares(form.inputs))
            else:
                self.pending.outputs.add_(outputs, alpha=place.sign)
            return True
        if (squared := form.squared()) is not None:
            self.accumulate(self.evaluate(squared), place.sign)
        return squared is not None

    def evaluate(self, squared: Form) -> Tensor:
        raise NotImplementedError

    def result(self) -> Tensor:
        if (pending := self.pending) is not None:
            self.pending = None
            self.accumulate(self.evaluate(pending))
        return super().result()


class Squares(_SumOverColumns):
    """Σᵥₙ g²."""

    takes_rows = True

    def evaluate(self, squared: Form) -> Tensor:
        total = squared.total()
        assert total is not None
        return total

    def mean(self) -> Tensor:
        """Return the result over N, as a tensor of its own."""
        if (pending := self.pending) is not None and self.value is None:
            return self.evaluate(pending.like(pending.outputs / self.n, pending.inputs)).to(self.dtype)
        return torch.div(self.result(), self.n, out=output(self.shape, self.result()))

    def add_rows(self, block: Tensor, rows: slice, place: ColumnRange) -> None:
        self.rows_of_value(rows).add_(sum_of_squares(block, (0, 1)), alpha=place.sign)

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        if not block.is_cpu or block.is_complex():
            self.accumulate(sum_of_squares(block, (0, 1)), place.sign)
            return
        gradients = _single_gradients(block)
        for gradient in gradients:
            if self.value is None:
                self.accumulate(clone(gradient).mul_(gradient), place.sign)
            else:
                self.value.addcmul_(gradient, gradient, value=place.sign)
        if not gradients:
            for piece in block.split(library_chunk_size(self.device) // max(block[:, 0].numel(), 1) + 1, 1):
                self.accumulate(piece.square().sum((0, 1)), place.sign)


class SampleSquares(_SumOverColumns):
    """Σᵥ g², for each sample."""

    def __init__(self, accumulator: Accumulator) -> None:
        super().__init__(accumulator)
        self.result_shape = (self.n, *self.shape)

    def evaluate(self, squared: Form) -> Tensor:
        out = allocate((1, *self.result_shape), self.dtype, self.device)
        return (out if squared.write(out) else squared.dense())[0]

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        if self.value is None:
            self.value = allocate(self.result_shape, self.dtype, self.device).zero_()
        if len(block) == 1 and not block.is_complex():
            self.value[samples].addcmul_(block[0], block[0], value=place.sign)
        else:
            self.value[samples].add_(sum_of_squares(block, (0,)), alpha=place.sign)


class Stack(Reduction):
    """g itself, `[V, N, *shape]`, for all samples or for some. With `by_sample` it is stored as `[N, V, *shape]`."""

    is_linear = True

    def __init__(
        self, accumulator: Accumulator, columns: int, samples: Sequence[int] | None, by_sample: bool = False
    ) -> None:
        super().__init__(accumulator)
        self.by_sample = by_sample
        self.samples = samples
        self.missing: Collection[int] = range(columns)
        self.result_shape = (columns, self.n if samples is None else len(samples), *self.shape)

    def _claim(self, start: int, stop: int) -> Tensor:
        if self.value is None:
            columns, samples, *shape = self.result_shape
            stored = allocate(
                (samples, columns, *shape) if self.by_sample else self.result_shape, self.dtype, self.device
            )
            self.value = stored.transpose(0, 1) if self.by_sample else stored
        if stop - start == self.result_shape[0]:
            self.missing = ()
            return self.value
        self.missing = set(self.missing).difference(range(start, stop))
        return self.value[start:stop]

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        if self.samples is not None and not self.samples:
            return True
        picked = form if self.samples is None else form.picked(self.samples)
        if picked.write(self._claim(place.offset, place.offset + form.columns)):
            return True
        if picked is form:
            return False
        for columns, samples, block in picked.blocks(self.scratch):
            self.add_block(block, columns, samples, place)
        return True

    def add_block(self, block: Tensor, columns: slice, samples: slice, place: ColumnRange) -> None:
        self._claim(place.offset + columns.start, place.offset + columns.stop)[:, samples] = block

    def result(self) -> Tensor:
        if self.value is not None and self.missing:
            self.value.index_fill_(0, on_device(sorted(self.missing), self.device), 0)
        return super().result() if self.value is None else self.value
