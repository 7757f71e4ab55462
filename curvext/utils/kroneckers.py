"""Products and inverses of lists of Kronecker factors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod

from torch import Tensor

from curvext.kronecker._decomposition import eigh
from curvext.kronecker._factors import kron, multiply

__all__ = [
    "all_tensors_of_order",
    "apply_inv_kfac_mat_prod",
    "apply_kfac_mat_prod",
    "inv_kfac_mat_prod",
    "inv_kfacs",
    "is_matrix",
    "is_tensor_of_order",
    "is_vector",
    "kfac_mat_prod",
    "kfacs_to_mat",
    "two_kfacs_to_mat",
]

_Shift = float | Sequence[float] | None
_LARGEST_INVERSE = 1e8


def kfacs_to_mat(factors: Iterable[Tensor]) -> Tensor:
    """Compute F₁ ⊗ F₂ ⊗ … as a dense matrix. `curvext.kronecker.Kronecker` works with it without building it.

    Args:
        factors: Matrices `[mᵢ, nᵢ]`. A factor of shape `[nᵢ]` stands for a diagonal matrix.

    Returns:
        A new tensor of shape `[∏ mᵢ, ∏ nᵢ]`.
    """
    return kron(_listed(factors))


def two_kfacs_to_mat(A: Tensor, B: Tensor) -> Tensor:
    """Compute A ⊗ B as a dense matrix."""
    return kfacs_to_mat([A, B])


def apply_kfac_mat_prod(factors: Iterable[Tensor], mat: Tensor) -> Tensor:
    """Compute (F₁ ⊗ F₂ ⊗ …) `mat`, one factor at a time.

    Args:
        factors: As for `kfacs_to_mat`.
        mat: A vector `[∏ nᵢ]` or a matrix `[∏ nᵢ, K]`.

    Returns:
        `[∏ mᵢ]` or `[∏ mᵢ, K]`.
    """
    factors = _listed(factors)
    widths = [factor.shape[-1] for factor in factors]
    if mat.ndim not in (1, 2) or len(mat) != prod(widths):
        raise ValueError(f"Expected shape [{prod(widths)}] or [{prod(widths)}, K], not {list(mat.shape)}.")
    return multiply(factors, widths, mat[None])[0] if mat.ndim == 1 else multiply(factors, widths, mat.T).T


def kfac_mat_prod(factors: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """Return `apply_kfac_mat_prod` for these factors, as a function of `mat`."""
    return partial(apply_kfac_mat_prod, _listed(factors))


def inv_kfacs(factors: Iterable[Tensor], shift: _Shift = None) -> list[Tensor]:
    """Compute (Fᵢ + λᵢI)⁻¹ for each factor. To damp their product instead, use `curvext.kronecker.Kronecker`.

    Args:
        factors: Symmetric matrices, or diagonals.
        shift: λᵢ: one number for all factors, or one for each. By default 0.

    Returns:
        The inverses, in the factors' shapes. Their eigenvalues are clamped to ±10⁸, so a singular factor has one too.
    """
    factors = _listed(factors)
    shifts = shift if isinstance(shift, Sequence) else [0.0 if shift is None else shift] * len(factors)
    if len(shifts) != len(factors):
        raise ValueError(f"There are {len(factors)} factors but {len(shifts)} shifts. Pass one for each, or a number.")
    return [_inverse(factor, amount) for factor, amount in zip(factors, shifts)]


def inv_kfac_mat_prod(factors: Iterable[Tensor], shift: _Shift = None) -> Callable[[Tensor], Tensor]:
    """Return the function that multiplies by (F₁ + λ₁I)⁻¹ ⊗ (F₂ + λ₂I)⁻¹ ⊗ …, with `shift` as for `inv_kfacs`."""
    return kfac_mat_prod(inv_kfacs(factors, shift))


def apply_inv_kfac_mat_prod(factors: Iterable[Tensor], mat: Tensor, shift: _Shift = None) -> Tensor:
    """Compute ((F₁ + λ₁I)⁻¹ ⊗ (F₂ + λ₂I)⁻¹ ⊗ …) `mat`, in the shape of `mat`, with `shift` as for `inv_kfacs`."""
    return inv_kfac_mat_prod(factors, shift)(mat)


def is_tensor_of_order(order: int, tensor: Tensor) -> bool:
    """Tell whether a tensor has `order` axes."""
    return tensor.ndim == order


def all_tensors_of_order(order: int, tensors: Iterable[Tensor]) -> bool:
    """Tell whether each tensor has `order` axes."""
    return all(tensor.ndim == order for tensor in tensors)


def is_matrix(tensor: Tensor) -> bool:
    """Tell whether a tensor has two axes."""
    return tensor.ndim == 2


def is_vector(tensor: Tensor) -> bool:
    """Tell whether a tensor has one axis."""
    return tensor.ndim == 1


def _listed(factors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(factors, Tensor):
        raise TypeError("Expected a list of factors, but got a tensor. Write a single factor as [factor].")
    factors = list(factors)
    if not factors or any(factor.ndim not in (1, 2) for factor in factors):
        shapes = [list(factor.shape) for factor in factors]
        raise ValueError(f"Expected one or more factors, each a matrix or a diagonal, but got shapes {shapes}.")
    return factors


def _inverse(factor: Tensor, shift: float) -> Tensor:
    values, vectors = eigh(factor)
    inverted = (values + shift).reciprocal().clamp(-_LARGEST_INVERSE, _LARGEST_INVERSE)
    return inverted if vectors is None else ((vectors * inverted) @ vectors.T).to(factor)
