"""Forms whose gradients have two sides: one from the cotangents and one from the inputs."""

from collections.abc import Iterator
from math import prod

import numpy as np
import torch
from torch import Tensor

from curvext._forms.base import Form
from curvext._forms.sides import Side
from curvext._matmul import matmul
from curvext._memory import Scratch, library_chunk_size, spans

_WORK_PER_THREAD = 2**19  # Multiplications from which one gradient's product is worth a call of its own.


class Factored(Form):
    """A form whose gradients, read as matrices, are sums of outer products of a cotangent and an input."""

    inputs_first: bool  # Whether the input indexes the rows of that matrix.
    counts: np.ndarray  # The positions of each sample, padding apart.

    def sides(self) -> tuple[Side, Side]:
        """Return the cotangents and the inputs."""
        raise NotImplementedError


class MatrixProduct(Factored):
    """A factored form whose blocks come from multiplying its sides."""

    positions: int  # Padding included.

    def operands(self, columns: slice, samples: slice, scratch: Scratch) -> tuple[Tensor, Tensor]:
        """Return `[v, n, ..., rows, T]` and `[v, n, ..., T, columns]`. The inputs have one column for all."""
        raise NotImplementedError

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        left, right = self.operands(columns, samples, scratch)
        leading = max(len(left), len(right)), left.shape[1]
        out = scratch.take("block", (*leading, *left.shape[2:-1], right.shape[-1]), left)
        return (torch.mul if self.positions == 1 else torch.matmul)(left, right, out=out).view(*leading, *self.shape)

    def goes_one_by_one(self) -> bool:
        """A single gradient stays in a CPU's cache until it has been reduced, where a block of them would not."""
        work = self.positions * prod(self.shape)
        return self.device.type == "cpu" and self.positions > 1 and work >= _WORK_PER_THREAD * torch.get_num_threads()

    def blocks(self, scratch: Scratch) -> Iterator[tuple[slice, slice, Tensor]]:
        return self._single_gradients(scratch) if self.goes_one_by_one() else super().blocks(scratch)

    def _single_gradients(self, scratch: Scratch) -> Iterator[tuple[slice, slice, Tensor]]:
        each = self.columns * self.positions * sum(side.width for side in self.sides())
        for span in spans(self.n, 2 * library_chunk_size(self.device) // each):
            operands = self.operands(slice(None), span, scratch)
            left, right = (side.flatten(2, -2).expand(self.columns, -1, -1, -1) for side in operands)
            out = scratch.take("block", (left.shape[2], right.shape[3]), left)
            for v in range(self.columns):
                for n, pair in enumerate(zip(left[v], right[v]), span.start):
                    yield slice(v, v + 1), slice(n, n + 1), matmul(*pair, out).view(1, 1, *self.shape)
