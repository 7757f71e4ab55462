"""Forms whose gradients have two sides: one from the cotangents and one from the inputs."""

from collections.abc import Iterator
from math import prod
from typing import Self

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.torch.state import is_tracing
from curvext._engine.base.torch.tensors import at_least_float32
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.matmul import matmul, product
from curvext._engine.forms.kernels.memory import Scratch, chunk_size, library_chunk_size, spans
from curvext._engine.forms.sides import Side

_WORK_PER_THREAD = 2**21  # Multiplications from which one sample's product is worth a call of its own.


class Factored(Form):
    """A form whose gradients, read as matrices, are sums of outer products of a cotangent and an input."""

    inputs_first: bool  # Whether the input indexes the rows of that matrix.
    counts: np.ndarray  # The positions of each sample, padding apart.
    positions: int  # Padding included.
    is_paired = True  # Whether its sides become Kronecker factors without being asked to.
    segments: tuple[tuple[object, int], ...] = ()  # If it was joined of several uses: each one's origin and positions.

    def unpaired(self) -> Self:
        return self._changed(is_paired=False)

    def sides(self) -> tuple[Side, Side]:
        """Return the cotangents and the inputs."""
        raise NotImplementedError

    def masked_inputs(self, kept: Tensor) -> Side:
        """Return the inputs, with zeros at the positions that `kept`, `[N, T]`, leaves out."""
        raise NotImplementedError


class MatrixProduct(Factored):
    """A factored form whose blocks come from multiplying its sides."""

    def operands(self, columns: slice, samples: slice, scratch: Scratch) -> tuple[Tensor, Tensor]:
        """Return `[v, n, ..., rows, T]` and `[v, n, ..., T, columns]`. The inputs have one column for all."""
        raise NotImplementedError

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        left, right = self.operands(columns, samples, scratch)
        leading = max(left.shape[0], right.shape[0]), left.shape[1]
        if left.itemsize < 4:
            return product(left, right).view(*leading, *self.shape)
        out = scratch.take("block", (*leading, *left.shape[2:-1], right.shape[-1]), left)
        return (torch.mul if self.positions == 1 else torch.matmul)(left, right, out=out).view(*leading, *self.shape)

    def goes_one_by_one(self) -> bool:
        """One sample's gradients stay in a CPU's cache until they are reduced, where those of many would not."""
        work = self.positions * prod(self.shape) * (1 if self.inputs_first else self.columns)
        is_large = self.positions > 1 and work >= _WORK_PER_THREAD * torch.get_num_threads()
        return is_large and self.device.type == "cpu" and not is_tracing()

    def blocks(self, scratch: Scratch) -> Iterator[tuple[slice, slice, Tensor]]:
        return self._by_sample(scratch) if self.goes_one_by_one() else super().blocks(scratch)

    def _by_sample(self, scratch: Scratch) -> Iterator[tuple[slice, slice, Tensor]]:
        each = self.columns * self.positions * sum(side.width for side in self.sides())
        # Columns on the left share the right operand, so they go on top of each other into one product.
        stacks = list(spans(self.columns, 1 if self.inputs_first else chunk_size(self.device) // prod(self.shape)))
        for span in spans(self.n, 2 * library_chunk_size(self.device) // each):
            operands = map(at_least_float32, self.operands(slice(None), span, scratch))
            lefts, rights = (side.flatten(2, -2).expand(self.columns, -1, -1, -1) for side in operands)
            for columns in stacks:
                count = columns.stop - columns.start
                left = lefts[columns].transpose(0, 1)
                stacked = scratch.copy("stack", left).flatten(1, 2) if count > 1 else left[:, 0]
                out = scratch.take("block", (count * lefts.shape[2], rights.shape[3]), lefts)
                for n, pair in enumerate(zip(stacked, rights[columns.start]), span.start):
                    yield columns, slice(n, n + 1), matmul(*pair, out).view(count, 1, *self.shape)
