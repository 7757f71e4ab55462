"""From Kronecker factors to the matrix that they stand for."""

from collections.abc import Iterable

import torch
from torch import Tensor

__all__ = ["kfacs_to_mat"]


def kfacs_to_mat(factors: Iterable[Tensor]) -> Tensor:
    """Compute F₁ ⊗ F₂ ⊗ … as a dense matrix. `curvext.kronecker.Kronecker` works with it without building it.

    Args:
        factors: Matrices `[mᵢ, nᵢ]`. A factor of shape `[nᵢ]` stands for a diagonal matrix.

    Returns:
        A new tensor of shape `[∏ mᵢ, ∏ nᵢ]`.
    """
    if isinstance(factors, Tensor):
        raise TypeError("Expected a list of factors, but got a tensor. Write a single factor as [factor].")
    factors = list(factors)
    if not factors or any(factor.ndim not in (1, 2) for factor in factors):
        shapes = [list(factor.shape) for factor in factors]
        raise ValueError(f"Expected one or more factors, each a matrix or a diagonal, but got shapes {shapes}.")
    product = factors[0].new_ones(1, 1)
    for factor in factors:
        # torch.kron fails on some strides, such as those of a transpose.
        product = torch.kron(product, factor.diag() if factor.ndim == 1 else factor.contiguous())
    return product
