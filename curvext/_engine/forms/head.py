"""Gradients of a linear layer under a cross-entropy, whose logits are made again for a few rows at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from math import prod
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine.base.cache import on_device
from curvext._engine.base.torch.state import without_autocast
from curvext._engine.base.torch.tensors import at_least_float32, wide
from curvext._engine.forms.base import Form, masked
from curvext._engine.forms.factored import Factored
from curvext._engine.forms.kernels.matmul import on_tensor_cores
from curvext._engine.forms.kernels.memory import Scratch, chunk_size, spans
from curvext._engine.forms.kernels.moment import Moment
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.ragged import wastes_much
from curvext._engine.forms.sides import Side, Vectors

_FEWEST_ROWS = 64  # That repay a reading of the weight.


def rows_at_once(rows: int, weight: Tensor) -> int:
    most = 2 * chunk_size(weight.device) // max(len(weight), 1)
    return max(min(most, -(-rows // 4)), _FEWEST_ROWS)


def probabilities(logits: Tensor) -> Tensor:
    """They stay in bfloat16 for tensor cores, as autograd's cotangent would. In float16 they would underflow."""
    stays = logits.dtype == torch.bfloat16 and on_tensor_cores(logits)
    return logits.softmax(-1, logits.dtype if stays else wide(logits.dtype))


class Residuals(NamedTuple):
    """Cotangents of the logits, scale · (p − q), with p their softmax and q a smoothed label.

    Attributes:
        inputs: `[..., in]`, for rows along the leading axes.
        targets: `[...]`. `misses` has p − 1 there, with the digits that p lacks.
        scales: `[V, ...]`, like `labels`.
    """

    weight: Tensor
    bias: Tensor | None
    smoothing: float
    inputs: Tensor
    targets: Tensor
    misses: Tensor
    scales: Tensor
    labels: Tensor

    def changed(self, by_row: Callable[[Tensor], Tensor], by_column: Callable[[Tensor], Tensor]) -> "Residuals":
        """Rearrange the rows of the tensors without and with an axis for columns."""
        return Residuals(*self[:3], *map(by_row, self[3:6]), *map(by_column, self[6:]))  # type: ignore[arg-type]

    def at(self, columns: slice, *rows: slice | Tensor) -> "Residuals":
        return self.changed(lambda tensor: tensor[rows], lambda tensor: tensor[(columns, *rows)])

    def dense(self) -> Tensor:
        """Return `[V, ..., classes]`."""
        with without_autocast():
            p = probabilities(F.linear(self.inputs, self.weight, self.bias))
        labels, scales, even = self.labels[..., None], self.scales[..., None], self.smoothing / len(self.weight)
        drawn = at_least_float32(p.expand(*labels.shape[:-1], -1).gather(-1, labels)) - 1
        at_labels = torch.where(labels == self.targets[..., None], self.misses[..., None], drawn)
        p = p.sub_(even) if even else p
        columns = p.mul_(scales[0])[None] if len(scales) == 1 else (p * scales).to(p.dtype)
        return columns.scatter_(-1, labels, ((at_labels + self.smoothing - even) * scales).to(p.dtype))


class HeadForm(Factored):
    """From residuals whose rows are `[N, T]`."""

    inputs_first = False

    def __init__(self, residuals: Residuals, counts: np.ndarray) -> None:
        columns, n, self.positions = residuals.scales.shape
        self.residuals, self.counts, self.matrix = residuals, counts, tuple(residuals.weight.shape)
        super().__init__(columns, n, self.matrix, residuals.scales.device)
        self._most = rows_at_once(columns * n * self.positions, residuals.weight)
        self.footprint = max(self.size, min(self.positions, self._most) * self.matrix[0])

    @property
    def held(self) -> int:
        return self.residuals.inputs.nbytes

    def pieces(self, columns: slice = slice(None), samples: slice = slice(None)) -> Iterator[Outer]:
        """Yield forms that add up to that of these samples, each with some of the positions."""
        chosen = self.residuals.at(columns, samples)
        longest = int(self.counts[samples].max(initial=1))  # Padding comes last.
        for span in spans(longest, self._most // max(prod(chosen.scales.shape[:2]), 1)):
            part = chosen.at(slice(None), slice(None), span)
            yield Outer(part.dense(), part.inputs, self.counts[samples])

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        block = reduce(Tensor.add_, (piece.dense() for piece in self.pieces(columns, samples)))
        return block.view(*block.shape[:2], *self.shape)

    def total(self, weights: Tensor | None = None) -> Tensor:
        is_uneven = wastes_much(self.counts, self.size, self.device)
        terms = (
            piece.total(None if weights is None else weights[samples])
            for samples in spans(self.n, 1 if is_uneven else self.n)
            for piece in self.pieces(samples=samples)
        )
        return reduce(Tensor.add_, terms).view(self.shape)

    def scaled(self, factor: Tensor) -> Form:
        return self._changed(residuals=self.residuals._replace(scales=self.residuals.scales * factor.to(self.device)))

    def only(self, kept: Tensor) -> Form:
        return self._changed(
            residuals=self.residuals.changed(partial(masked, kept=kept, axis=0), partial(masked, kept=kept, axis=1))
        )

    def picked(self, samples: Sequence[int]) -> Form:
        chosen = self.residuals.at(slice(None), on_device(samples, self.device))
        return HeadForm(chosen, self.counts[list(samples)]).reshaped(self.shape)

    def sides(self) -> tuple[Side, Side]:
        return _Classes(self), Vectors(self.residuals.inputs)

    def masked_inputs(self, kept: Tensor) -> Side:
        return Vectors(masked(self.residuals.inputs, kept, 0))


class _Classes(Side):
    """The cotangents of a head."""

    def __init__(self, form: HeadForm) -> None:
        self.form, self.width = form, form.matrix[0]

    def add_to(self, moment: Moment, scale: float, scratch: Scratch) -> None:
        for piece in self.form.pieces():
            piece.sides()[0].add_to(moment, scale, scratch)

    def sums(self) -> Tensor:
        return reduce(torch.add, (piece.sides()[0].sums() for piece in self.form.pieces()))
