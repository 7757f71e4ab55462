"""Inner products between all columns of all samples."""

from math import prod

import torch
from torch import Tensor

from curvext._engine.base.torch.tensors import as_real, wide
from curvext._engine.forms.base import Form
from curvext._engine.forms.indexed import Indexed
from curvext._engine.forms.kernels.matmul import product
from curvext._engine.forms.kernels.memory import allocate, chunk_size, spans
from curvext._engine.forms.kernels.moment import Moment
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.reductions.accumulator import Accumulator, ColumnRange, Reduction
from curvext._engine.forms.reductions.custom import Block, called

_TILE = 2**27  # Elements of the gradients that are multiplied at once. Two tiles are held.


class Kernel(Reduction):
    """gₙᵥ·gₘᵤ, `[N, V, N, V]`. The forms wait until all columns have come."""

    def __init__(self, accumulator: Accumulator, columns: int) -> None:
        super().__init__(accumulator)
        self.result_shape = (self.n, columns, self.n, columns)
        self._forms: list[tuple[Form, int]] = []

    def add_form(self, form: Form, place: ColumnRange) -> bool:
        self._forms.append((form.settled(), place.offset))
        return True

    def result(self) -> Tensor:
        if self._forms:
            self.value = self._by_grams() if self._grams_are_cheaper() else self._by_tiles()
            self._forms = []
        return super().result()

    def _grams_are_cheaper(self) -> bool:
        first = self._forms[0][0]
        if not isinstance(first, Outer | Indexed) or any(type(form) is not type(first) for form, _ in self._forms):
            return False
        # With several positions they square any cancellation, so they must save a good deal.
        return first.positions == 1 or 4 * first.positions**2 * first.outputs.shape[-1] < first.size

    def _by_grams(self) -> Tensor:
        first: Outer | Indexed = self._forms[0][0]  # type: ignore[assignment]
        (n, count, *_), positions = self.result_shape, first.positions
        outputs = first.outputs.new_zeros(n, count, *first.outputs.shape[2:])
        for form, offset in self._forms:
            outputs[:, offset : offset + form.columns] = form.outputs.transpose(0, 1)  # type: ignore[attr-defined]
        rows, kernel = outputs.flatten(0, 2), self.zeros(*self.result_shape)
        for i in spans(n, chunk_size(self.device) // (n * (count * positions) ** 2 or 1)):
            if isinstance(first, Outer):
                of_inputs = product(first.inputs[i], first.inputs.flatten(0, 1).mH).unflatten(2, (n, positions))
            else:
                of_inputs = first.ids[i, :, None, None] == first.ids
            products = product(outputs[i].flatten(0, 2), rows.mH).view(
                i.stop - i.start, count, positions, n, count, positions
            )
            kernel[i] = products.mul_(of_inputs[:, None, :, :, None]).sum((2, 5)).real
        return kernel

    def _by_tiles(self) -> Tensor:
        (n, count, *_), size = self.result_shape, self._forms[0][0].size
        tiles, kernel = list(spans(n, _TILE // max(count * size, 1))), self.zeros(*self.result_shape)
        for i, tile in enumerate(tiles):
            held = self._rows(tile)
            kernel[tile, :, tile] = Moment(len(held)).add_rows(held.T).result().view_as(kernel[tile, :, tile])
            for other in tiles[i + 1 :]:
                products = (held @ self._rows(other).T).view_as(kernel[tile, :, other])
                kernel[tile, :, other], kernel[other, :, tile] = products, products.permute(2, 3, 0, 1)
        return kernel

    def _rows(self, tile: slice) -> Tensor:
        """Return the gradients of some samples, `[n · V, size]`."""
        gradients = self._gradients(tile)
        return as_real(gradients).view(len(gradients) * gradients.shape[1], -1)

    def _gradients(self, tile: slice) -> Tensor:
        rows = allocate(
            (tile.stop - tile.start, self.result_shape[1], *self.shape), wide(self.parameter.dtype), self.device
        )
        if sum(form.columns for form, _ in self._forms) < self.result_shape[1]:
            rows.zero_()
        for form, offset in self._forms:
            part = form if len(rows) == self.n else form.picked(range(tile.start, tile.stop))
            for columns, samples, block in part.blocks(self.scratch):
                rows[samples, offset + columns.start : offset + columns.stop] = block.transpose(0, 1)
        return rows


class Pairs(Kernel):
    """What an extension's `reduce_pair` gives, `[N, N, ...]`."""

    def __init__(self, accumulator: Accumulator, columns: int, extension: object) -> None:
        super().__init__(accumulator, columns)
        self._extension, self._name = extension, self.state.name_of(self.index)

    def result(self) -> Tensor:
        if self.value is None:
            tiles = list(spans(self.n, _TILE // max(self.result_shape[1] * prod(self.shape), 1))) or [slice(0, 0)]
            firsts = map(self._block, tiles)
            self.value = torch.cat([torch.cat([self._pair(first, tile) for tile in tiles], 1) for first in firsts])
            self._forms = []
        return self.value

    def _block(self, tile: slice) -> Block:
        return Block(self._gradients(tile).transpose(0, 1), self.parameter, self._name)

    def _pair(self, first: Block, tile: slice) -> Tensor:
        second = first if tile == slice(0, self.n) else self._block(tile)
        found = called(self._extension, "reduce_pair", self._name, first, second)
        if getattr(found, "shape", ())[:2] != (sizes := (first.values.shape[1], second.values.shape[1])):
            raise ValueError(
                f"{type(self._extension).__name__}.reduce_pair must return a tensor {[*sizes, ...]} for {self._name}, "
                f"but gave {list(found.shape) if isinstance(found, Tensor) else found!r}."
            )
        return found
