"""Outer products over samples of very different lengths, as packed documents are, without padding to the longest."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import on_device
from curvext._engine.base.torch.state import is_tracing
from curvext._engine.forms.base import Form
from curvext._engine.forms.kernels.memory import Scratch
from curvext._engine.forms.outer import Outer
from curvext._engine.forms.sides import Side, Vectors

_WORTH_A_CALL = {"cpu": 2**20}  # Multiplications of one sample's product.
_WORTH_A_LAUNCH = 2**31


def wastes_much(counts: np.ndarray, size: int, device: torch.device) -> bool:
    """Tell whether padding costs more than a product for each sample does, for a weight with `size` entries."""
    if not len(counts) or 2 * counts.max() <= 3 * counts.mean() or is_tracing():
        return False
    return bool((counts.max() - counts.mean()) * size >= _WORTH_A_CALL.get(device.type, _WORTH_A_LAUNCH))


class Ragged(Outer):
    """From a form of one sample, whose positions are those of all samples in turn. `padded` gives an equal `Outer`.

    What has no way of its own here gets that, through `outputs` and `inputs`.
    """

    def __init__(self, flat: Outer, counts: np.ndarray, padded: Callable[[], Outer]) -> None:
        Form.__init__(self, flat.columns, len(counts), flat.shape, flat.device)
        self.flat, self.counts, self.positions, self._padded = flat, counts, int(counts.max()), cache(padded)
        self.matrix, self.inputs_first = flat.matrix, flat.inputs_first
        self.is_quick_to_multiply = flat.is_quick_to_multiply

    outputs = property(lambda self: self._padded().outputs)  # type: ignore[assignment]
    inputs = property(lambda self: self._padded().inputs)  # type: ignore[assignment]

    def _changed(self, **fields: object) -> Any:
        if "outputs" not in fields:
            return super()._changed(**fields)
        own = {name: getattr(self, name) for name in ("shape", "matrix", "inputs_first", "origin", "is_paired")}
        return self._padded()._changed(**own | fields)

    def _runs(self, samples: slice = slice(None)) -> Iterator[Outer]:
        ends = np.cumsum(self.counts)
        for start, end in zip((ends - self.counts)[samples], ends[samples]):
            sides = self.flat.outputs[:, :, start:end], self.flat.inputs[:, start:end]
            yield Outer(*sides, np.array([end - start]), self.inputs_first).reshaped(self.shape)

    @property
    def held(self) -> int:
        return self.flat.held

    def block(self, columns: slice, samples: slice, scratch: Scratch) -> Tensor:
        return torch.cat([run.block(columns, slice(0, 1), Scratch()) for run in self._runs(samples)], 1)

    def blocks(self, scratch: Scratch) -> Iterator[tuple[slice, slice, Tensor]]:
        for n, run in enumerate(self._runs()):
            yield from ((columns, slice(n, n + 1), block) for columns, _, block in run.blocks(scratch))

    def rows(self, span: slice) -> None:
        return None

    def total(self, weights: Tensor | None = None) -> Tensor:
        owners = on_device(np.repeat(np.arange(self.n), self.counts), self.device)
        flat = self.flat._changed(inputs_first=self.inputs_first, shape=self.shape)
        return flat.total(None if weights is None else weights.to(self.device)[owners])

    def norms_by_grams(self) -> tuple[Tensor, Tensor] | None:
        if 2 * int(np.square(self.counts).sum()) * sum(self.matrix) > int(self.counts.sum()) * self.size:
            return None
        norms, scales = zip(*(run.grams() for run in self._runs()))
        return torch.cat(norms), torch.cat(scales)

    def sides(self) -> tuple[Side, Side]:
        return _Runs(self.flat.outputs, lambda: self.outputs), _Runs(self.flat.inputs, lambda: self.inputs)


class _Runs(Vectors):
    """The vectors of all samples in turn."""

    def __init__(self, values: Tensor, padded: Callable[[], Tensor]) -> None:
        super().__init__(values)
        self._padded = padded

    def sums(self) -> Tensor:
        return Vectors(self._padded()).sums()
