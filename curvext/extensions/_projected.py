"""Random projections of the per-sample gradients. Users store them, so the map must never change."""

import hashlib
from math import isqrt, prod
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from curvext._engine import (
    Block,
    Cache,
    Convolution,
    Extension,
    Outers,
    as_real,
    on_tensor_cores,
    positive_integer,
    product,
    wide,
    without_wrappers,
)

_maps = Cache(2**28)


class _Map(NamedTuple):
    """R = L ⊗ M for a parameter read as a matrix `[rows, columns]`. A side is `[long, short]`, or None for I."""

    rows: int
    columns: int
    left: Tensor | None
    right: Tensor | None

    @property
    def sizes(self) -> tuple[int, int]:
        down = self.rows if self.left is None else self.left.shape[1]
        return down, self.columns if self.right is None else self.right.shape[1]

    def of(self, matrices: Tensor) -> Tensor:
        """Project `[n, rows, columns]` to `[n, k]`."""
        return self.of_halves(_times(matrices, self.right))

    def of_halves(self, halves: Tensor) -> Tensor:
        """The same, once the right side is projected. All samples go into one product."""
        return (halves if self.left is None else (halves.mT.contiguous() @ self.left).mT).flatten(1)


def _matrix_of(shape: tuple[int, ...]) -> tuple[int, int]:
    """A vector is folded into a square, with zeros at its end."""
    if len(shape) > 1:
        return shape[0], prod(shape[1:])
    columns = isqrt(max(prod(shape), 1) - 1) + 1
    return -(-prod(shape) // columns), columns


def _signs(label: str, long: int, short: int, like: Tensor) -> Tensor | None:
    if short >= long:
        return None
    bits = np.unpackbits(np.frombuffer(hashlib.shake_256(label.encode()).digest(-(-long * short // 8)), np.uint8))
    signs = torch.tensor(bits[: long * short].reshape(long, short), device=like.device).to(wide(like.dtype))
    return signs.mul_(2).sub_(1).div_(short**0.5)


def _times(vectors: Tensor, side: Tensor | None) -> Tensor:
    if side is None or not on_tensor_cores(vectors):
        return vectors if side is None else product(vectors, side)
    signs = side.sign().to(vectors.dtype)  # They are exact in any type. With a leading axis, no operand is copied.
    return product(vectors, signs if vectors.is_contiguous() else signs[None]).div_(side.shape[1] ** 0.5)


class ProjectedGrad(Extension):
    """`grad_projected`, `[N, k]` with k ≤ `dim`: R gₙ, for a random R with E[RᵀR] = I.

    R is a Kronecker product of two matrices of random signs, one for each side of the parameter. It is fixed by the
    seed and by the parameter's name and shape, on any device and in any release, so stored vectors stay comparable.
    A parameter of at most `dim` entries is kept whole.

    Args:
        dim: The most numbers for each parameter.
        seed: Chooses R.
    """

    savefield, per_sample, degree, is_linear = "grad_projected", True, 1, True
    _takes_half = True

    def __init__(self, dim: int, seed: int = 0) -> None:
        if isinstance(seed, bool) or not isinstance(seed, Integral):
            raise ValueError(f"seed must be an integer, not {seed!r}.")
        self.dim: int = positive_integer("dim", dim)
        self.seed: int = int(seed)

    def _map(self, name: str, shape: tuple[int, ...], like: Tensor) -> _Map:
        if (found := _maps.get(key := (self.dim, self.seed, name, shape, wide(like.dtype), like.device))) is None:
            name = without_wrappers(name)
            (rows, columns), label = _matrix_of(shape), f"{self.seed}|{name}|{'x'.join(map(str, shape))}"
            # As square as fits. A side that is shorter than its share leaves the rest to the other.
            down = min(rows, max(isqrt(self.dim), self.dim // columns))
            sides = _signs(f"{label}|left", rows, down, like), _signs(f"{label}|right", columns, self.dim // down, like)
            found = _Map(rows, columns, *sides)
            _maps.put(key, found, 1000 + sum(side.nbytes for side in sides if side is not None))
        return found

    def reduce(self, block: Block) -> Tensor:
        values = as_real(block.values[0])
        flat = values.reshape(len(values), size := prod(values.shape[1:]))
        if size <= self.dim:
            return flat
        found = self._map(block.name, tuple(values.shape[1:]), flat)
        padding = found.rows * found.columns - size
        matrices = (F.pad(flat, (0, padding)) if padding else flat).view(len(flat), found.rows, found.columns)
        return found.of(matrices)

    def reduce_outers(self, outers: Outers) -> Tensor | None:
        cotangents = outers.cotangents[0]
        if outers.parameter.numel() <= self.dim or outers.parameter.ndim < 2:
            return None
        found = self._map(outers.name, tuple(outers.parameter.shape), cotangents)
        (down, across), positions = found.sizes, cotangents.shape[1]
        sides = found.rows * down * (found.left is not None) + found.columns * across * (found.right is not None)
        left, right = (outers.inputs, cotangents) if outers.inputs_first else (cotangents, outers.inputs)
        if positions * (sides + down * across) > (positions + across) * found.rows * found.columns:
            if min(found.rows, found.columns) >= positions:
                return None
            # A thin adapter's gradients are smaller than its factors. With the thin side first, they fold into rows.
            return found.of(product(left.mT, right) if found.rows < found.columns else product(right.mT, left).mT)
        return product(_times(left, found.left).mT, _times(right, found.right)).flatten(1)

    def reduce_lookups(self, outers: Outers) -> Tensor | None:
        if outers.parameter.numel() <= self.dim or outers.parameter.ndim < 2:
            return None
        found = self._map(outers.name, tuple(outers.parameter.shape), cotangents := outers.cotangents[0])
        left = (
            F.one_hot(outers.inputs, found.rows).to(cotangents.dtype)
            if found.left is None
            else found.left[outers.inputs]
        )
        return (left.mT @ _times(cotangents, found.right)).flatten(1)

    def _reduce_convolution(self, form: Convolution, parameter: Tensor, name: str) -> Tensor | None:
        """The patches are projected by a convolution with a few random filters."""
        geometry = form.geometry
        if form.size <= self.dim or not form.is_plain:
            return None
        if form.is_quick_to_multiply:
            return super()._reduce_convolution(form, parameter, name)
        found = self._map(name, form.shape, form.maps)
        if found.right is None or 4 * found.sizes[1] > found.rows:
            return None
        filters, options = (
            found.right.T.reshape(-1, *form.shape[1:]),
            (geometry.stride, geometry.padding, geometry.dilation),
        )
        images = torch.convolution(
            form.images.flatten(0, 2), filters, None, *options, False, [0] * len(geometry.kernel), 1
        )
        halves = form.maps.flatten(0, 2).flatten(2) @ images.flatten(2).mT
        return found.of_halves(halves.unflatten(0, form.maps.shape[1:3]).sum(1))
