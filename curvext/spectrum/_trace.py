"""The trace by XTrace (Epperly, Tropp and Webber), with a standard error that counts the covariance of its terms."""

import torch
from torch import Tensor

from curvext._engine import positive_integer, without_autocast
from curvext.spectrum._probing import BlockDiagonal, Operator, probing


def trace(operator: Operator, *, products: int = 100, progress: bool = False) -> tuple[float, float]:
    """An unbiased estimate of the trace, by XTrace, and its standard error.

    Each of m = products/2 vectors ωᵢ of random signs gives tᵢ = tr(PᵢA) + ωᵢᵀ(I − Pᵢ)A(I − Pᵢ)ωᵢ, where Pᵢ projects
    on the span of Aωⱼ for all j ≠ i. The estimate is the mean of the tᵢ. It is exact if the rank is below m, if
    D ≤ `products`, and for Kronecker blocks. Memory is about 2 · `products` vectors.

    Args:
        operator: A symmetric `[D, D]` operator A.
        products: The budget of matrix-vector products, at least 6.
        progress: Whether to show a progress bar.

    Returns:
        The estimate and its standard error, which leaves out rounding.
    """
    if positive_integer("products", products) < 6:
        raise ValueError(f"The standard error needs at least 6 products, but `products` is {products}.")
    with probing(operator, "Trace", products // 2 * 2, progress) as prober:
        if isinstance(prober.operator, BlockDiagonal):
            return float(prober.operator.diagonal.sum()), 0.0
        if prober.dim <= products:
            return float(prober.to_dense().trace()), 0.0
        signs = prober.random_signs(products // 2)
        basis, sketch = torch.linalg.qr(prober @ signs)
        images = prober @ basis
    if not sketch.any():
        return 0.0, 0.0
    with without_autocast():
        return _leave_one_out(*(matrix.cpu().double() for matrix in (basis.T @ images, sketch, basis.T @ signs)))


def _leave_one_out(matrix: Tensor, images: Tensor, probes: Tensor) -> tuple[float, float]:
    """XTrace from A, the Aωᵢ and the ωᵢ, each `[m, m]` in an orthonormal basis of the Aωᵢ."""
    matrix = (matrix + matrix.T) / 2
    normals = _normals(images)
    kept = probes - normals * (normals * probes).sum(0)  # Pᵢωᵢ
    residual_images = images - matrix @ kept  # A(I − Pᵢ)ωᵢ
    curvature = normals.T @ matrix @ normals
    estimates = matrix.trace() - curvature.diag() + (probes * images - kept * (images + residual_images)).sum(0)

    # The tᵢ share vectors, so their spread understates the error. With dᵢⱼ the change in tᵢ when ωⱼ is left out
    # too, E[dᵢⱼdⱼᵢ] is their covariance. Pᵢ then loses the part of normal j that is orthogonal to normal i.
    cosines = normals.T @ normals
    sines = (1 - cosines**2).clamp(min=1e-12).sqrt()

    def along_lost(columns: Tensor) -> Tensor:
        dots = columns.T @ normals
        return (dots - cosines * dots.diag()[:, None]) / sines

    lost_curvature = (curvature.diag() - 2 * cosines * curvature + cosines**2 * curvature.diag()[:, None]) / sines**2
    overlap = along_lost(probes)
    changes = ((overlap**2 - 1) * lost_curvature + 2 * overlap * along_lost(residual_images)).fill_diagonal_(0)
    count = len(estimates)
    covariance = (changes * changes.T).sum() / (count * (count - 1))
    return float(estimates.mean()), float((estimates.var() / count + covariance.clamp(min=0)).sqrt())


def _normals(columns: Tensor) -> Tensor:
    """For each column, a unit vector orthogonal to all the others: the inverse transpose, made safe for low rank."""
    left, singular, right = torch.linalg.svd(columns)
    relative = (singular / singular[0]).clamp(min=torch.finfo(singular.dtype).eps)
    return torch.nn.functional.normalize(left / relative @ right, dim=0)
