"""Eigenpairs of largest magnitude, by ARPACK's restarted Lanczos method."""

import inspect

import numpy as np
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh
from torch import Tensor

from curvext.spectrum._probing import Operator, Prober, probing, require_at_least

# ARPACK accepts a residual below tol · max(|λ|, this).
_ARPACK_FLOOR = np.finfo(np.float64).eps ** (2 / 3)
# The search for a missed eigenvalue only has to tell whether there is one.
_SEARCH_BASIS, _SEARCH_TOL = 4, 0.005


def top_eigenpairs(
    operator: Operator, k: int = 1, *, tol: float | None = None, max_restarts: int = 1000, progress: bool = False
) -> tuple[Tensor, Tensor]:
    """The `k` eigenpairs of largest magnitude, by ARPACK.

    Lanczos methods tend to miss copies of a repeated eigenvalue, so a short search of the remaining space follows.
    Its start is random too: with a small chance it overlooks a copy that lies near the smallest value returned.

    Args:
        operator: A symmetric `[D, D]` operator A.
        k: How many, from 1 to D.
        tol: Each pair has ‖Av − λv‖ ≤ tol·|λ|, or is at the rounding level of the products. The error of a
            well-separated λ is of order tol². Defaults to the square root of the dtype's epsilon.
        max_restarts: The most restarts in one run of ARPACK.
        progress: Whether to show a count of the products.

    Returns:
        The eigenvalues `[k]`, with their signs and largest magnitude first, and orthonormal eigenvectors `[D, k]`.

    Raises:
        RuntimeError: If ARPACK does not converge.
    """
    require_at_least(1, k=k, max_restarts=max_restarts)
    if tol is not None and not 0 < tol < 1:
        raise ValueError(f"`tol` is a relative residual, between 0 and 1, got {tol}.")
    with probing(operator, "Eigenpairs", None, progress) as prober:
        if k > prober.dim:
            raise ValueError(f"An operator of shape {tuple(operator.shape)} has no {k} eigenpairs. Lower `k`.")
        if prober.dim <= 2 * _basis_size(k):
            values, vectors = torch.linalg.eigh(prober.to_dense())
            values, vectors = _largest(values, vectors, k)
        else:
            values, vectors = _Arpack(prober, tol or prober.eps**0.5, max_restarts).top(k)
    return values.to(prober.device, prober.dtype), vectors.to(prober.device, prober.dtype)


def _basis_size(k: int) -> int:
    return max(2 * k + 2, 12)


def _largest(values: Tensor, vectors: Tensor, k: int) -> tuple[Tensor, Tensor]:
    order = values.abs().argsort(descending=True, stable=True)[:k]
    return values[order], vectors[:, order]


class _Arpack:
    """Runs of `eigsh` on one operator, in float64 on the CPU."""

    def __init__(self, prober: Prober, tol: float, max_restarts: int) -> None:
        self._prober, self._tol, self._max_restarts = prober, tol, max_restarts
        self._rng = np.random.default_rng(prober.generator.initial_seed())
        self._start = self._random_vector()
        self._start_image = prober @ self._start
        self._rounding = prober.eps * float(self._start_image.norm() / self._start.norm())

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        if self._rounding == 0:
            return torch.zeros(k), torch.eye(self._prober.dim, k)
        values, vectors = self._run(k, self._tol, _basis_size(k), known=self._start[:, :0])
        # One start vector sees one copy of a repeated eigenvalue, so look again in the space that is left.
        for _ in range(k - 1):
            bar = float(values[-1].abs() * (1 + self._tol) + self._prober.eps * values[0].abs())
            if values[0].abs() <= bar or self._left(vectors) * (1 + _SEARCH_TOL) <= bar:
                break
            value, vector = self._run(1, self._tol, _basis_size(1), known=vectors)
            if value.abs() <= bar:
                break
            values, vectors = _largest(torch.cat([values, value]), torch.cat([vectors, vector], dim=1), k)
        return values, vectors

    def _left(self, known: Tensor) -> float:
        """Roughly the largest magnitude outside the span of `known`."""
        return float(self._run(1, _SEARCH_TOL, _SEARCH_BASIS, known)[0].abs())

    def _run(self, k: int, tol: float, basis_size: int, known: Tensor) -> tuple[Tensor, Tensor]:
        """The top `k` pairs orthogonal to the columns of `known`."""
        # In this unit ARPACK's floor is the rounding of a product, so eigenvalues near zero converge too.
        unit = self._rounding / (tol * _ARPACK_FLOOR)

        def project(columns: Tensor) -> Tensor:
            return columns - known @ (known.T @ columns)

        def multiply(vector: np.ndarray) -> np.ndarray:
            column = torch.from_numpy(vector).reshape(-1, 1)
            # ARPACK stops at a product that is exactly zero, so shift by as little as rounding would.
            return (project(self._multiply(project(column))) + self._rounding * column).numpy() / unit

        matrix = LinearOperator((self._prober.dim,) * 2, multiply, dtype=np.float64)
        start = project(self._random_vector() if known.numel() else self._start).numpy().ravel()
        # Before SciPy 1.17, ARPACK drew its restart vectors from a fixed seed of its own.
        seeded = {"rng": self._rng} if "rng" in inspect.signature(eigsh).parameters else {}
        try:
            values, vectors = eigsh(matrix, k, v0=start, ncv=basis_size, tol=tol, maxiter=self._max_restarts, **seeded)
        except ArpackNoConvergence as error:
            raise RuntimeError(
                f"ARPACK did not converge in {self._max_restarts} restarts, as happens when eigenvalues lie close"
                " together. Raise `tol` or `max_restarts`, or change `k`."
            ) from error
        return _largest(torch.from_numpy(values * unit - self._rounding), torch.from_numpy(vectors), k)

    def _multiply(self, column: Tensor) -> Tensor:
        return self._start_image if torch.equal(column, self._start) else self._prober @ column

    def _random_vector(self) -> Tensor:
        return torch.from_numpy(self._rng.standard_normal((self._prober.dim, 1)))
