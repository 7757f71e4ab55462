"""Sums of squared magnitudes, in at least float32, with one reading of a large tensor."""

from math import gcd

import torch
from torch import Tensor

from curvext._engine.base.torch.tensors import as_real, at_least_float32, wide

_LONGEST = 2**14  # On a CPU, `vector_norm` loses digits on longer vectors.


def squares(tensor: Tensor) -> Tensor:
    """Return |x|², elementwise."""
    return as_real(tensor).square().sum(-1) if tensor.is_complex() else at_least_float32(tensor).square()


def squared_lengths(vectors: Tensor) -> Tensor:
    """Return Σ |x|² over the last axis."""
    vectors = as_real(vectors).flatten(-2) if vectors.is_complex() else vectors
    length = vectors.shape[-1]
    piece = length if length <= _LONGEST else gcd(length, _LONGEST)
    if torch.is_grad_enabled() or (piece < min(length, 64) and vectors.is_cpu):
        return squares(vectors).sum(-1)
    if 64 <= piece < length:
        return squared_lengths(vectors.unflatten(-1, (-1, piece))).sum(-1)
    return torch.linalg.vector_norm(vectors, dim=-1, dtype=wide(vectors.dtype)).square_()


def sum_of_squares(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return Σ |x|² over leading axes, along which a CPU's `vector_norm` is slow."""
    if tensor.is_cpu or torch.is_grad_enabled():
        return squares(tensor).sum(axes)
    return torch.linalg.vector_norm(tensor, dim=axes, dtype=wide(tensor.dtype)).square_()
