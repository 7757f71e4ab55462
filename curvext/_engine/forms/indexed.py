"""Gradients of a lookup table: each position adds its cotangent to one row."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import on_device
from curvext._engine.base.torch.tensors import at_least_float32
from curvext._engine.forms.base import Form, masked
from curvext._engine.forms.factored import Factored
from curvext._engine.forms.kernels.matmul import product
from curvext._engine.forms.kernels.memory import Scratch
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.sides import OneHot, Side, Vectors


class Indexed(Factored):
    """From cotangents `[V, N, T, width]` and row numbers `[N, T]`. `counted` is false where no row was read."""

    inputs_first = True

    def __init__(self, outputs: Tensor, ids: Tensor, counted: Tensor, height: int, counts: np.ndarray) -> None:
        self.outputs, self.ids, self.counted, self.counts = at_least_float32(outputs), ids, counted, counts
        self.matrix, self.positions = (height, outputs.shape[-1]), ids.shape[1]
        super().__init__(len(outputs), len(ids), self.matrix, outputs.device)

    def like(self, outputs: Tensor, ids: Tensor, counted: Tensor) -> "Indexed":
        return Indexed(outputs, ids, counted, self.matrix[0], self.counts).reshaped(self.shape)

    def scaled(self, factor: Tensor) -> Form:
        return self._changed(outputs=self.outputs * factor.to(self.device))

    def only(self, kept: Tensor) -> Form:
        return self._changed(outputs=masked(self.outputs, kept, 1))

    def sides(self) -> tuple[Side, Side]:
        return Vectors(self.outputs), OneHot(self.ids, self.counted.to(self.outputs.dtype), self.matrix[0])

    def masked_inputs(self, kept: Tensor) -> Side:
        return OneHot(self.ids, (self.counted & kept).to(self.outputs.dtype), self.matrix[0])

    def rows(self, span: slice) -> Form | None:
        if self.shape != self.matrix:
            return None
        inside = (self.ids >= span.start) & (self.ids < span.stop)
        outputs, ids = self.outputs.where(inside[..., None], 0), (self.ids - span.start) * inside
        return Indexed(outputs, ids, self.counted, span.stop - span.start, self.counts)

    def picked(self, samples: Sequence[int]) -> Form:
        chosen = on_device(samples, self.device)
        return self.like(self.outputs[:, chosen], self.ids[chosen], self.counted[chosen])

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        shape = (*self.outputs[columns, samples].shape[:2], *self.shape)
        out = scratch.take("block", shape, self.outputs)
        return self.add_to(self.outputs.new_zeros(shape) if out is None else out.zero_(), columns, samples)

    def add_to(self, block: Tensor, columns: slice, samples: slice) -> Tensor:
        outputs, ids, (height, width) = self.outputs[columns, samples], self.ids[samples], self.matrix
        tables = torch.arange(outputs.shape[0] * outputs.shape[1], device=self.device).view(*outputs.shape[:2], 1)
        block = block.contiguous()
        block.view(-1, width).index_add_(0, (tables * height + ids).flatten(), outputs.flatten(0, 2).to(block.dtype))
        return block

    def write(self, out: Tensor) -> bool:
        if out.is_contiguous():
            self.add_to(out.zero_(), slice(None), slice(None))
        return out.is_contiguous()

    def squared(self) -> "Indexed":
        # A sample may read a row several times. Those cotangents are added up before they are squared.
        ordered = self.ids.sort().values.contiguous()
        first = torch.searchsorted(ordered, self.ids.contiguous())
        offsets = torch.arange(self.n, device=self.device)[:, None] * self.ids.shape[1]
        flat = self.outputs.flatten(1, 2)
        added = torch.zeros_like(flat).index_add_(1, (first + offsets).flatten(), flat)
        return self.like(added.square().sum(0).view(1, *self.outputs.shape[1:]), ordered, self.counted)

    def total(self, weights: Tensor | None = None) -> Tensor:
        outputs = self.outputs[0] if weights is None else self.outputs[0] * weights.to(self.outputs)[:, None, None]
        return outputs.new_zeros(self.matrix).index_add_(0, self.ids.flatten(), outputs.flatten(0, 1)).view(self.shape)

    def norms(self) -> Tensor:
        return self.squared().outputs.sum((0, 2, 3))

    def inner(self, other: Outer) -> Tensor:
        """Return each sample's inner product with a product of the same matrix, as in a tied output layer."""
        left, right = other.ordered(other.outputs[0], other.inputs)
        read = left.gather(2, self.ids[:, None].expand(-1, other.positions, -1))
        return (read * product(right, self.outputs[0].mT)).sum((1, 2))
