"""The root of any Hessian that separates over samples, by autodiff, in the smallest blocks that it has."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from curvext._engine.base.cache import cached, on_device
from curvext._engine.base.errors import UnsupportedError
from curvext._engine.base.torch.tensors import as_real
from curvext._engine.curvature.hessian import LocalHessian
from curvext._engine.curvature.sqrt import NOT_FINITE, Columns, HessianSqrt
from curvext._engine.forms.kernels.memory import chunk_size, spans
from curvext._engine.graph.ops import Edge, Shape
from curvext._engine.samples.codes import noise, telling_scales
from curvext._engine.samples.owners import NOBODY, Owners
from curvext._engine.samples.rows import rank_within_sample

_MOST_ENTRIES = 2**28  # Of all blocks together.


class Inseparable(Exception):
    """The Hessian couples different samples."""


class TooDense(UnsupportedError):
    """The Hessian's blocks are too large to factor."""


class Flat:
    """Several tensors, handled as one real vector. A complex element counts as two.

    Attributes:
        samples: The sample of each element.
    """

    def __init__(self, edges: Sequence[Edge], owners: Mapping[Edge, Owners]) -> None:
        self.edges, self.shapes = edges, [(*e.shape, 2) if e.dtype.is_complex else e.shape for e in edges]
        self.sizes = list(map(prod, self.shapes))
        self.length, self.device = sum(self.sizes), edges[0].op.device
        self.dtype = torch.float64 if any(edge.dtype.to_real() == torch.float64 for edge in edges) else torch.float32
        self.owners = _joined(*((owners[edge], shape) for edge, shape in zip(edges, self.shapes)))
        self.samples = np.broadcast_to(self.owners.ids, self.length)

    def split(self, flat: Tensor) -> Columns:
        parts = (part.reshape(len(flat), *shape) for part, shape in zip(flat.split(self.sizes, 1), self.shapes))
        return {e: torch.complex(*p.unbind(-1)) if e.dtype.is_complex else p for e, p in zip(self.edges, parts)}


class Identity(HessianSqrt):
    """Each term is one element."""

    def __init__(self, edges: Sequence[Edge], owners: Mapping[Edge, Owners]) -> None:
        self._flat = flat = Flat(edges, owners)
        super().__init__(torch.ones(flat.length, dtype=flat.dtype, device=flat.device), flat.owners)

    def exact(self, sign: int, columns: slice) -> Columns:
        numbers = torch.arange(columns.start, columns.stop, device=self._flat.device)
        return self._flat.split(self.weights * (self.places(sign) == numbers[:, None]))


class Blocks(Flat):
    """Finds how a Hessian splits."""

    def __init__(self, curvature: LocalHessian, owners: Mapping[Edge, Owners]) -> None:
        super().__init__(curvature.edges, owners)
        self.curvature = curvature

    @property
    def parts(self) -> np.ndarray:
        """The number of each element's input."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def multiply(self, flat: Tensor) -> Tensor:
        columns = self.split(flat)
        products = self.curvature @ columns
        parts = [
            as_real(products[edge] if edge in products else torch.zeros_like(columns[edge]))
            .reshape(len(flat), -1)
            .to(self.dtype)
            for edge in self.edges
        ]
        return torch.cat(parts, 1)

    def partitions(self) -> Iterator[np.ndarray]:
        """Yield block numbers: the lines along the last axis, then those along the second."""
        offsets, samples = np.cumsum([0, *self.sizes]), self.samples
        for axis in (-1, 1):
            lines = np.concatenate([_lines(shape, axis) + offset for shape, offset in zip(self.shapes, offsets)])
            yield np.unique(lines * (samples.max() + 2) + samples + 1, return_inverse=True)[1]

    def separates_samples(self) -> bool:
        return self.separates(self.samples + 1, judged_by=self.parts)

    def separates(self, labels: np.ndarray, judged_by: np.ndarray | None = None) -> bool:
        """Tell whether scaling each block commutes with H.

        Rounding is judged by the largest value in a block, or in a group of `judged_by`, so a small head counts too.
        """
        vector = noise((1, self.length), self.dtype, self.device)
        product, blocks = self.multiply(vector)[0], on_device(labels, self.device)
        groups = blocks if judged_by is None else on_device(judged_by, self.device)
        sizes = product.abs().nan_to_num(0, 0)
        largest = sizes.new_zeros(self.length + 1).scatter_reduce_(0, groups, sizes, "amax")[groups]
        coarsest = max((torch.finfo(dtype) for dtype in self.curvature.dtypes), key=lambda info: info.smallest_normal)
        tolerance = 128 * torch.finfo(self.dtype).eps * largest + 32 * coarsest.smallest_normal * coarsest.eps
        flags = []
        for scales in telling_scales(int(labels.max()) + 1, self.dtype, self.device)[:, blocks]:
            flags.append(((self.multiply(vector * scales)[0] - product * scales).abs() > tolerance).any())
        return not torch.stack(flags).any()


class BlockRoot(HessianSqrt):
    """Each term is an eigenpair of a block."""

    must_be_finite = True

    def __init__(self, curvature: LocalHessian, owners: Mapping[Edge, Owners], is_diagonal: bool) -> None:
        self._blocks = blocks = Blocks(curvature, owners)
        self.split, length = blocks.split, blocks.length
        self.length, self.device, self.dtype = length, blocks.device, blocks.dtype
        self.members: Tensor | None = None  # The elements of each block, padded with `length`. None if diagonal.
        if is_diagonal or blocks.separates(np.arange(length)):
            ones = torch.ones(1, length, dtype=self.dtype, device=self.device)
            super().__init__(blocks.multiply(ones)[0], blocks.owners)
            return
        samples = blocks.samples
        labels = next((labels for labels in blocks.partitions() if blocks.separates(labels)), None)
        if labels is None and not blocks.separates_samples():
            raise Inseparable
        labels = np.unique(samples, return_inverse=True)[1] if labels is None else labels
        members = np.full((labels.max() + 1, np.bincount(labels).max()), length)
        members[labels, rank_within_sample(labels)] = np.arange(length)
        self.members = on_device(members, self.device)
        values, self.vectors = self._eigenpairs(self.members, blocks.parts[members[:, 0]])
        super().__init__(
            values.flatten(), Owners(np.repeat(np.append(samples, NOBODY)[members[:, 0]], members.shape[1]))
        )

    def _eigenpairs(self, members: Tensor, parts: np.ndarray) -> tuple[Tensor, Tensor]:
        count, size = members.shape
        if count * size**2 > _MOST_ENTRIES:
            raise TooDense(
                f"The Hessian of the loss has {count} dense blocks of {size} × {size}, and the limit is "
                f"{_MOST_ENTRIES:,} entries. Use smaller batches, a built-in loss, or curvext.operators.GGN."
            )
        blocks = torch.empty(count, size, size, dtype=self.dtype, device=self.device)
        for span in spans(size, chunk_size(self.device) // self.length):
            units = blocks.new_zeros(span.stop - span.start, self.length + 1).scatter_(1, members.T[span], 1)
            products = torch.nn.functional.pad(self._blocks.multiply(units[:, :-1]), (0, 1))
            blocks[:, span] = products[:, members].transpose(0, 1)
        if not blocks.isfinite().all():
            raise UnsupportedError(NOT_FINITE)
        values, vectors = blocks.new_empty(count, size), blocks
        for span in spans(count, chunk_size(self.device) // size**2):
            # In single precision LAPACK can return NaN for blocks with many zeros, and not every device has double.
            values[span], vectors[span] = (
                part.to(self.dtype) for part in torch.linalg.eigh(blocks[span].cpu().double())
            )
        # Rounding leaves a singular block with tiny eigenvalues of either sign, on the scale of its input's largest.
        rounding = 8 * size * torch.finfo(self.dtype).eps * values.abs().amax(1)
        inputs = on_device(parts, self.device)
        floor = rounding.new_zeros(len(self._blocks.edges)).scatter_reduce_(0, inputs, rounding, "amax")[inputs]
        return values.where((values > rounding[:, None] / size) | (values < -floor[:, None]), 0), vectors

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
        return self._combine(self.scales(sign) * (self.places(sign) == numbers[:, None]))

    def sampled(self, sign: int, count: int, scale: float) -> Columns:
        # Random signs give a smaller variance than normal draws.
        signs = torch.randint(2, (count, len(self.weights)), device=self.device, dtype=self.dtype).mul_(2).sub_(1)
        return self._combine(signs.mul_(scale * self.scales(sign)))


@cached
def _joined(*parts: tuple[Owners, Shape]) -> Owners:
    aligned = (
        (owners.ids if owners.ids.ndim == len(shape) else owners.ids[..., None], shape) for owners, shape in parts
    )
    return Owners(np.concatenate([np.broadcast_to(ids, shape).ravel() for ids, shape in aligned]))


def _lines(shape: Shape, axis: int) -> np.ndarray:
    """Return, for each element, the flat position of the first one in its line along an axis."""
    positions = np.arange(prod(shape)).reshape(shape)
    return (np.broadcast_to(positions.take([0], axis), shape) if len(shape) > 1 else positions).ravel()
