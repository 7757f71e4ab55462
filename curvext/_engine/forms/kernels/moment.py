"""Running sums of xxᵀ. One triangle is computed, and mirrored at the end."""

from typing import Self

import torch
from torch import Tensor

from curvext._engine.base.torch.tensors import at_least_float32, wide
from curvext._engine.forms.kernels.matmul import matmul, on_tensor_cores, product, suits_onednn
from curvext._engine.forms.kernels.memory import allocate, chunk_size, library_chunk_size, spans
from curvext._engine.forms.kernels.squares import sum_of_squares

_STRIP = 192  # Columns that one product fills. Narrower strips waste less, but run slower.
_PIECES = 8  # A product with a small result has too little to share among threads, unless its rows are split.


class Moment:
    """A symmetric matrix `[width, width]`, or its diagonal."""

    def __init__(self, width: int, diagonal: bool = False) -> None:
        self.width, self.diagonal = width, diagonal
        self._sum: Tensor | None = None
        self._unmirrored: list[slice] = []

    def chunk_size(self, device: torch.device) -> int:
        """Return how many elements to add at once: more for a large sum, which is read and written each time."""
        return min(max(library_chunk_size(device), 0 if self.diagonal else 4 * self.width**2), 4 * chunk_size(device))

    def add_rows(self, rows: Tensor, scale: float = 1) -> Self:
        """Add scale · xxᵀ for each row x of `[R, width]`."""
        if self.diagonal:
            for span in spans(len(rows), chunk_size(rows.device) // max(self.width, 1)):
                self.add(sum_of_squares(rows[span], (0,)), scale)
        elif self.width > _STRIP * (8 if on_tensor_cores(rows) else 1):
            for span in spans(max(len(rows), 1), 4 * chunk_size(rows.device) // self.width):
                self.add_pairs(rows[span], None, scale)
        elif suits_onednn(rows.T, rows) and rows.T.is_contiguous():
            self.add(matmul(rows.T, rows), scale)
        elif len(rows) >= 2 * _PIECES * self.width and len(rows) % _PIECES == 0:
            pieces = rows.unflatten(0, (_PIECES, -1))
            self.add(product(pieces.mT, pieces).sum(0), scale)
        else:
            self.add(product(rows.T, rows), scale)
        return self

    def add_groups(self, groups: Tensor, scale: float) -> None:
        """The same for `[groups, R, width]`."""
        if self.diagonal or self.width > _STRIP or len(groups) < _PIECES:
            for rows in groups:
                self.add_rows(rows, scale)
        else:
            self.add(product(groups.mT, groups).sum(0), scale)

    def add(self, value: Tensor, scale: float = 1) -> None:
        """Add a whole matrix, or a diagonal, that nobody else holds."""
        if self._sum is None:
            self._sum = value if scale == 1 else value.mul_(scale)
        else:
            self._sum.add_(value, alpha=scale)

    def add_pairs(self, rows: Tensor, partners: Tensor | None, scale: float) -> Self:
        """Add scale · xyᵀ for each row x and its partner y, or itself. The caller knows the sum to be symmetric."""
        keep = self._sum is not None
        if self._sum is None:
            self._sum = allocate((self.width, self.width), wide(rows.dtype), rows.device)
        strip = _STRIP * (1 if rows.is_cpu else 8)
        self._unmirrored = [slice(start, start + strip) for start in range(0, self.width, strip)]
        rows = rows if on_tensor_cores(rows) else at_least_float32(rows)
        by_onednn = suits_onednn(rows.T, rows)
        entries = rows.T.contiguous() if by_onednn else rows.T
        others = entries if partners is None else partners.T
        for columns in self._unmirrored:
            total, left, right = self._sum[columns.start :, columns], entries[columns.start :], others[columns].T
            if rows.itemsize < 4:
                torch.addmm(total, left, right, torch.float32, beta=int(keep), alpha=scale, out=total)
            elif not by_onednn:
                total.addmm_(left, right, beta=int(keep), alpha=scale)
            elif keep:
                total.add_(matmul(left, right), alpha=scale)
            else:
                torch.mul(matmul(left, right), scale, out=total)
        return self

    def result(self) -> Tensor:
        assert self._sum is not None
        for columns in self._unmirrored[:-1]:
            strip = self._sum[columns.stop :, columns]
            # Reading down the columns of the whole matrix would miss a CPU's cache.
            self._sum[columns, columns.stop :] = (strip.contiguous() if strip.is_cpu else strip).T
        self._unmirrored = []
        return self._sum
