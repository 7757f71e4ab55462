"""Products with a list of factors. A factor is a matrix, or a vector for a diagonal one."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import torch
from torch import Tensor

from curvext._engine import matmul, without_autocast


def multiply(factors: Sequence[Tensor | None], sizes: Sequence[int], rows: Tensor) -> Tensor:
    """Multiply each row of `[K, ∏ sizes]` by F₁ ⊗ F₂ ⊗ …, one axis at a time. `None` is the identity."""
    result, count = rows, len(rows)
    with without_autocast():
        for axis, (factor, size) in enumerate(zip(factors, sizes)):
            if factor is not None:
                dtype = torch.promote_types(factor.dtype, result.dtype)
                result = _along_middle(factor.to(dtype), result.to(dtype).reshape(count, size, prod(sizes[axis + 1 :])))
            count *= size if factor is None else len(factor)
    heights = (size if factor is None else len(factor) for factor, size in zip(factors, sizes))
    return result.reshape(len(rows), prod(heights))


def _along_middle(factor: Tensor, stack: Tensor) -> Tensor:
    if factor.ndim == 1:
        return factor[:, None] * stack
    if stack.shape[2] == 1:  # One matrix product, not a batch of matrix-vector products.
        return matmul(stack.squeeze(2), factor.T)
    return matmul(factor, stack[0]) if len(stack) == 1 else factor @ stack


def kron(factors: Sequence[Tensor]) -> Tensor:
    """Build F₁ ⊗ F₂ ⊗ … as a new matrix."""
    # torch.kron fails on some strides, such as those of a transpose.
    matrices = (factor.diag() if factor.ndim == 1 else factor.contiguous() for factor in factors)
    return reduce(torch.kron, matrices, factors[0].new_ones(1, 1))


def outer(vectors: Sequence[Tensor]) -> Tensor:
    """Return the outer product, `[n₁, n₂, …]`, as a new tensor."""
    return reduce(lambda product, vector: product[..., None] * vector, vectors, vectors[0].new_ones(()))


def diagonal(factor: Tensor) -> Tensor:
    return factor if factor.ndim == 1 else factor.diagonal()
