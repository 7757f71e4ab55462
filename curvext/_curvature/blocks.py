"""The root of any Hessian that separates over samples, by autodiff, in the smallest blocks that it has."""

from collections.abc import Iterator, Mapping
from math import prod

import numpy as np
import torch
from torch import Tensor

from curvext._curvature.hessian import Curvature
from curvext._curvature.root import Columns, Root
from curvext._errors import UnsupportedError
from curvext._kernels.memory import chunk_size, spans
from curvext._samples.owners import NOBODY, Owners
from curvext._samples.probe import telling_scales
from curvext._samples.rows import rank_within_sample
from curvext._sweep.ops import Edge, Shape

_MOST_ENTRIES = 2**28  # Of all blocks together.


class Inseparable(Exception):
    """The Hessian couples different samples."""


class TooDense(UnsupportedError):
    """The Hessian's blocks are too large to factor."""


class BlockRoot(Root):
    """Each term is an eigenpair of a block. All inputs are handled as one flat vector."""

    def __init__(self, curvature: Curvature, owners: Mapping[Edge, Owners], is_diagonal: bool) -> None:
        self.curvature, self.edges = curvature, curvature.edges
        self.sizes = [prod(edge.shape) for edge in self.edges]
        self.length, self.device = sum(self.sizes), self.edges[0].op.device
        self.dtype = torch.float64 if any(edge.dtype == torch.float64 for edge in self.edges) else torch.float32
        samples = np.concatenate([np.broadcast_to(owners[edge].ids, edge.shape).ravel() for edge in self.edges])
        self.members: Tensor | None = None  # The elements of each block, padded with `length`. None if diagonal.
        if is_diagonal or self._separates(np.arange(self.length)):
            super().__init__(self._finite(self._multiply(self._tensor(np.ones((1, self.length))))[0]), samples)
            return
        blocks = next((labels for labels in self._partitions(samples) if self._separates(labels)), None)
        if blocks is None:
            raise Inseparable
        members = np.full((blocks.max() + 1, np.bincount(blocks).max()), self.length)
        members[blocks, rank_within_sample(blocks)] = np.arange(self.length)
        self.members = torch.from_numpy(members).to(self.device)
        values, self.vectors = self._eigenpairs(self.members)
        super().__init__(values.flatten(), np.repeat(np.append(samples, NOBODY)[members[:, 0]], members.shape[1]))

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device, self.dtype)

    def split(self, flat: Tensor) -> Columns:
        parts = flat.split(self.sizes, 1)
        return {edge: part.reshape(len(flat), *edge.shape) for edge, part in zip(self.edges, parts)}

    def _multiply(self, flat: Tensor) -> Tensor:
        columns = self.split(flat)
        products = self.curvature @ columns
        parts = [products.get(edge, torch.zeros_like(columns[edge])).reshape(len(flat), -1) for edge in self.edges]
        return torch.cat(parts, 1).to(self.dtype)

    @staticmethod
    def _finite(products: Tensor) -> Tensor:
        if not products.isfinite().all():
            raise UnsupportedError(
                "A second derivative is not finite at these values. Look for NaN in the forward pass, or for a "
                "root, a norm or a fractional power at zero, and add a small constant there."
            )
        return products

    def _partitions(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        """Yield block numbers: the lines along the last axis, those along the second, then whole samples."""
        offsets = np.cumsum([0, *self.sizes])
        for axis in (-1, 1):
            lines = np.concatenate([_lines(edge.shape, axis) + offset for edge, offset in zip(self.edges, offsets)])
            yield np.unique(lines * (samples.max() + 2) + samples + 1, return_inverse=True)[1]
        yield np.unique(samples, return_inverse=True)[1]

    def _separates(self, labels: np.ndarray) -> bool:
        """Tell whether scaling each block commutes with H."""
        generator = np.random.default_rng(0)
        vector = self._tensor(generator.uniform(1, 2, (1, self.length)))
        product = self._finite(self._multiply(vector))
        tolerance = 128 * torch.finfo(self.dtype).eps * product.abs().max()
        for scales in map(self._tensor, telling_scales(labels)):
            if ((self._multiply(vector * scales) - product * scales).abs() > tolerance).any():
                return False
        return True

    def _eigenpairs(self, members: Tensor) -> tuple[Tensor, Tensor]:
        count, size = members.shape
        if count * size**2 > _MOST_ENTRIES:
            raise TooDense(
                f"The Hessian of the loss has {count} dense blocks of {size} × {size}, and the limit is "
                f"{_MOST_ENTRIES:,} entries. Use smaller batches, a built-in loss, or curvext.operators.GGN."
            )
        blocks = torch.empty(count, size, size, dtype=self.dtype, device=self.device)
        for span in spans(size, chunk_size(self.device) // self.length):
            units = blocks.new_zeros(span.stop - span.start, self.length + 1).scatter_(1, members.T[span], 1)
            products = torch.nn.functional.pad(self._multiply(units[:, :-1]), (0, 1))
            blocks[:, span] = products[:, members].transpose(0, 1)
        values, vectors = blocks.new_empty(count, size), blocks
        for span in spans(count, chunk_size(self.device) // size**2):
            # In single precision LAPACK can return NaN for blocks with many zeros.
            values[span], vectors[span] = map(self._finite, torch.linalg.eigh(blocks[span].double()))
        # Rounding leaves a singular block with tiny eigenvalues of either sign.
        noise = 8 * size * torch.finfo(self.dtype).eps * values.abs().amax(1, keepdim=True)
        return values.where((values > noise / size) | (values < -noise.max()), 0), vectors

    def _combine(self, coefficients: Tensor) -> Columns:
        """Return the columns that weight each term's vector by a coefficient, `[V, terms]`."""
        if self.members is None:
            return self.split(coefficients)
        by_block = torch.einsum("bik,vbk->vbi", self.vectors, coefficients.view(-1, *self.members.shape))
        flat = by_block.new_zeros(len(by_block), self.length + 1)
        flat[:, self.members.flatten()] = by_block.flatten(1)
        return self.split(flat[:, :-1])

    def exact(self, sign: int, columns: slice) -> Columns:
        numbers = torch.arange(columns.start, columns.stop, device=self.device)
        return self._combine(self.scales(sign) * (self.places(sign)[0] == numbers[:, None]))

    def sampled(self, sign: int, count: int, scale: float) -> Columns:
        # Random signs give a smaller variance than normal draws.
        signs = torch.randint(2, (count, len(self.weights)), device=self.device, dtype=self.dtype).mul_(2).sub_(1)
        return self._combine(signs.mul_(scale * self.scales(sign)))


def _lines(shape: Shape, axis: int) -> np.ndarray:
    """Return, for each element, the flat position of the first one in its line along an axis."""
    positions = np.arange(prod(shape)).reshape(shape)
    return (np.broadcast_to(positions.take([0], axis), shape) if len(shape) > 1 else positions).ravel()
