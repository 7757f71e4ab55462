"""Damped inverses of a stack of like blocks. Each acts on gradients `[blocks, rows, columns]`.

A side is a stack of matrices `[blocks, n, n]`, or of diagonals `[blocks, n]`. A block with one factor has one row.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from curvext._engine import matmul
from curvext.kronecker._decomposition import Spectrum, decompose, in_float64

_ROUNDING = 1e-4  # Of its diagonal. It keeps a singular float32 factor definite, however small the damping.

Sides = tuple[Tensor | None, Tensor | None]  # On the left and on the right. None is the identity.
Stack = Sequence[Sequence[Tensor]]  # For each block, its one or two factors.


class FactoredInverse:
    """The damping is shared out among the factors, which are inverted on their own: two products for each solve.

    With s the product of the factors' mean eigenvalues, each of k factors is shifted by (damping / s)^(1/k) of its own.

    Attributes:
        is_definite: A flag on the device. If it is not set, the inverses are of no use.
    """

    def __init__(self, blocks: Stack, damping: Tensor) -> None:
        sides = [in_float64(torch.stack(side)) for side in zip(*blocks)]
        means = [_diagonals(side).mean(1) for side in sides]
        damping = damping.to(sides[0])
        weight = (torch.stack(means).prod(0).abs() / damping) ** (1 / len(sides))
        inverses, flags = [], [mean >= 0 for mean in means]
        for side, mean in zip(sides, means):
            factor = torch.where(mean > 0, weight / mean, 0)  # Where any factor is zero, all count as zero.
            side = side * factor.view(-1, *[1] * (side.ndim - 1))
            _diagonals(side).mul_(1 + _ROUNDING).add_(1)
            if side.ndim == 2:
                inverses.append(side.reciprocal())
                flags.append((side > 0).all(1))
            else:
                root, failed = torch.linalg.cholesky_ex(side)
                identity = torch.eye(side.shape[1], dtype=side.dtype, device=side.device)
                halves = torch.linalg.solve_triangular(root, identity, upper=False)
                inverses.append(halves.mT @ halves)
                flags.append(failed == 0)
        inverses[0] = inverses[0] / damping
        self._sides = _padded([inverse.to(blocks[0][0]) for inverse in inverses])
        self.is_definite = torch.stack(flags).all().to(blocks[0][0].device)

    def __call__(self, gradients: Tensor, out: Tensor) -> None:
        _between(self._sides, gradients, out)


class EigenInverse:
    """Exactly (K + damping·I)⁻¹, in the eigenbases of the factors: four products for each solve."""

    def __init__(self, spectra: Sequence[Sequence[Spectrum]]) -> None:
        sides = list(zip(*spectra))
        self._values = [torch.stack([values for values, _ in side]) for side in sides]
        bases = [None if side[0].basis is None else torch.stack([basis for _, basis in side]) for side in sides]
        left, right = _padded(bases)
        self._into = None if left is None else left.mT, right
        self._back = left, None if right is None else right.mT

    def damp(self, damping: float | Tensor, factor_damping: float) -> None:
        """Set the damping, which takes no new decomposition."""
        shifted = [values + factor_damping * values.amax(1, keepdim=True) for values in self._values]
        product = shifted[-1][:, None] if len(shifted) == 1 else shifted[0][:, :, None] * shifted[1][:, None]
        self._eigenvalues = product + (damping.to(product) if isinstance(damping, Tensor) else damping)

    def __call__(self, gradients: Tensor, out: Tensor) -> None:
        rotated = torch.empty_like(gradients)
        _between(self._into, gradients, rotated)
        _between(self._back, rotated.div_(self._eigenvalues), out)


def factored_inverses(stacks: Sequence[Stack], damping: Tensor) -> list[FactoredInverse]:
    """Invert all with one wait for the device. Factors that are indefinite are refused, unless rounding did it."""
    inverses = [FactoredInverse(stack, damping) for stack in stacks]
    flags = torch.stack([inverse.is_definite.to(damping.device) for inverse in inverses]).tolist() if stacks else []
    return [
        inverse if is_definite else FactoredInverse([list(_repaired(factors)) for factors in stack], damping)
        for stack, inverse, is_definite in zip(stacks, inverses, flags)
    ]


def eigen_inverses(stacks: Sequence[Stack]) -> list[EigenInverse]:
    """Decompose all with one wait for the device."""
    spectra = iter(decompose([factor for stack in stacks for factors in stack for factor in factors]))
    return [EigenInverse([[next(spectra) for _ in factors] for factors in stack]) for stack in stacks]


def _repaired(factors: Sequence[Tensor]) -> Iterator[Tensor]:
    for values, basis in decompose(factors):
        yield values if basis is None else (basis * values) @ basis.T


def _diagonals(side: Tensor) -> Tensor:
    return side if side.ndim == 2 else side.diagonal(0, 1, 2)


def _padded(sides: Sequence[Tensor | None]) -> Sides:
    return sides[0] if len(sides) == 2 else None, sides[-1]


def _between(sides: Sides, middle: Tensor, out: Tensor) -> None:
    """Write left · middle · right to `out`."""
    left, right = sides
    if left is not None:
        middle = left[:, :, None] * middle if left.ndim == 2 else _product(left, middle)
    if right is None:
        out.copy_(middle)
    elif right.ndim == 2:
        torch.mul(middle, right[:, None], out=out)
    else:
        _product(middle, right, out)


def _product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if len(left) > 1 or left.numel() * right.shape[2] < 2**20:  # Only a large product repays the choice of a library.
        return torch.bmm(left, right, out=out)
    product = matmul(left[0], right[0])[None]
    return product if out is None else out.copy_(product)
