"""Eigenpairs at an end of the spectrum, by ARPACK's restarted Lanczos method."""

import inspect
from typing import Literal

import numpy as np
import torch
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh
from torch import Tensor

from curvext._engine import positive_integer, relative_tolerance
from curvext.spectrum._probing import Operator, Prober, probing

Which = Literal["largest", "smallest"]

# ARPACK accepts a residual below tol · max(|λ|, this).
_ARPACK_FLOOR = np.finfo(np.float64).eps ** (2 / 3)
# The search for a missed eigenvalue only has to tell whether there is one.
_SEARCH_BASIS, _SEARCH_TOL = 4, 0.005
# The low end of a curvature's spectrum is crowded: it takes a larger basis, and hundreds of products.
_LEAST_BASIS = {"largest": 12, "smallest": 32}
_LEAST_SPARSE_DIM = {"largest": 0, "smallest": 512}
_NOISE = 0.01  # In a given start, which may lack the wanted direction altogether.


def top_eigenpairs(
    operator: Operator,
    k: int = 1,
    which: Which = "largest",
    *,
    start: Tensor | None = None,
    tol: float | None = None,
    max_restarts: int = 1000,
    progress: bool = False,
) -> tuple[Tensor, Tensor]:
    """The `k` eigenpairs of largest magnitude, or the algebraically smallest, by ARPACK.

    Lanczos methods tend to miss copies of a repeated eigenvalue, so a search of the remaining space follows.
    Its start is random too: with a small chance it overlooks a copy that lies near the last value returned.

    Args:
        operator: A symmetric `[D, D]` operator A.
        k: How many, from 1 to D.
        which: `"largest"` in magnitude, or `"smallest"`, where negative comes before zero.
        start: `[D]` or `[D, j]`: guesses of the eigenvectors, such as those of a few training steps ago.
        tol: Each pair has ‖Av − λv‖ ≤ tol·|λ|, or is at the rounding level of the products. The smallest are often
            zero, so for them λ is measured from twice the root mean square of all eigenvalues. The error of a
            well-separated λ is of order tol². Defaults to the square root of the products' precision.
        max_restarts: The most restarts in one run of ARPACK.
        progress: Whether to show a count of the products.

    Returns:
        The eigenvalues `[k]`, with their signs and the most extreme first, and orthonormal eigenvectors `[D, k]`.

    Raises:
        RuntimeError: If ARPACK does not converge.
    """
    k, max_restarts = positive_integer("k", k), positive_integer("max_restarts", max_restarts)
    tol = relative_tolerance(tol)
    if which not in ("largest", "smallest"):
        raise ValueError(f"`which` must be 'largest' or 'smallest', not {which!r}.")
    with probing(operator, "Eigenpairs", None, progress) as prober:
        if k > prober.dim:
            raise ValueError(f"An operator of shape {(prober.dim,) * 2} has no {k} eigenpairs. Lower `k`.")
        guess = None if start is None else _joined(start, prober.dim)
        if prober.dim <= max(2 * _basis_size(k, which), _LEAST_SPARSE_DIM[which]):
            values, vectors = torch.linalg.eigh(prober.to_dense())
            values, vectors = _most_extreme(values, vectors, k, which)
        else:
            values, vectors = _Arpack(prober, which, guess, tol or prober.eps**0.5, max_restarts).top(k)
    return values.to(prober.device, prober.dtype), vectors.to(prober.device, prober.dtype)


def _joined(start: Tensor, dim: int) -> Tensor:
    """One unit column with equal parts of all guesses, since Lanczos starts from a single vector."""
    if not isinstance(start, Tensor) or start.ndim not in (1, 2) or len(start) != dim or not start.isfinite().all():
        found = list(start.shape) if isinstance(start, Tensor) else type(start).__name__
        raise ValueError(f"`start` must be a finite tensor of shape [D] or [D, j] with D = {dim}, got {found}.")
    columns = torch.nn.functional.normalize(start.detach().cpu().double().reshape(dim, -1), dim=0)
    return torch.nn.functional.normalize(columns.sum(1, keepdim=True), dim=0)


def _basis_size(k: int, which: Which) -> int:
    return max(2 * k + 2, _LEAST_BASIS[which])


def _extremity(values: Tensor, which: Which) -> Tensor:
    return values.abs() if which == "largest" else -values


def _most_extreme(values: Tensor, vectors: Tensor, k: int, which: Which) -> tuple[Tensor, Tensor]:
    order = _extremity(values, which).argsort(descending=True, stable=True)[:k]
    return values[order], vectors[:, order]


class _Arpack:
    """Runs of `eigsh` on one operator, in float64 on the CPU."""

    def __init__(self, prober: Prober, which: Which, guess: Tensor | None, tol: float, max_restarts: int) -> None:
        self._prober, self._which, self._tol, self._max_restarts = prober, which, tol, max_restarts
        self._rng = np.random.default_rng(prober.generator.initial_seed())
        noise = self._random_vector()
        self._start = noise if guess is None else guess + _NOISE * noise / noise.norm()
        self._probe = self._start if which == "largest" else noise
        self._probe_image = prober @ self._probe
        size = float(self._probe_image.norm() / self._probe.norm())
        self._rounding = prober.eps * size
        # Three quarters of the eigenvalues lie below twice their root mean square, so those wanted become negative.
        # ARPACK stops at a product that is exactly zero, so the largest are shifted too, by as little as rounding.
        self._shift = self._rounding if which == "largest" else -2 * size

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        if self._rounding == 0:
            return torch.zeros(k), torch.eye(self._prober.dim, k)
        which = self._which
        values, vectors = self._run(k, self._tol, _basis_size(k, which), known=self._start[:, :0])
        # One start vector sees one copy of a repeated eigenvalue, so look again in the space that is left.
        for _ in range(k - 1):
            first, last = _extremity(values[[0, -1]], which).tolist()
            bar = last * (1 + self._tol) + self._prober.eps * first
            if first <= bar or (which == "largest" and self._left(vectors) * (1 + _SEARCH_TOL) <= bar):
                break
            value, vector = self._run(1, self._tol, _basis_size(1, which), known=vectors)
            if _extremity(value, which) <= bar:
                break
            values, vectors = _most_extreme(torch.cat([values, value]), torch.cat([vectors, vector], dim=1), k, which)
        return values - self._shift, vectors

    def _left(self, known: Tensor) -> float:
        """Roughly the largest magnitude outside the span of `known`."""
        return float(self._run(1, _SEARCH_TOL, _SEARCH_BASIS, known)[0].abs())

    def _run(self, k: int, tol: float, basis_size: int, known: Tensor) -> tuple[Tensor, Tensor]:
        """The `k` most extreme pairs of the shifted operator that are orthogonal to the columns of `known`."""
        # In this unit ARPACK's floor is the rounding of a product, so eigenvalues near zero converge too.
        unit = self._rounding / (tol * _ARPACK_FLOOR)

        def project(columns: Tensor) -> Tensor:
            return columns - known @ (known.T @ columns)

        def multiply(vector: np.ndarray) -> np.ndarray:
            column = project(torch.from_numpy(vector).reshape(-1, 1))
            image = self._probe_image if torch.equal(column, self._probe) else self._prober @ column
            return project(image + self._shift * column).numpy() / unit

        matrix = LinearOperator((self._prober.dim,) * 2, multiply, dtype=np.float64)
        start = project(self._random_vector() if known.numel() else self._start).numpy().ravel()
        options = {"v0": start, "ncv": basis_size, "tol": tol, "maxiter": self._max_restarts}
        # Before SciPy 1.17, ARPACK drew its restart vectors from a fixed seed of its own.
        seeded = {"rng": self._rng} if "rng" in inspect.signature(eigsh).parameters else {}
        try:
            values, vectors = eigsh(matrix, k, which="LM" if self._which == "largest" else "SA", **options, **seeded)
        except ArpackNoConvergence as error:
            raise RuntimeError(
                f"ARPACK did not converge in {self._max_restarts} restarts, as happens when eigenvalues lie close"
                " together. Raise `tol` or `max_restarts`, or change `k`."
            ) from error
        return _most_extreme(torch.from_numpy(values * unit), torch.from_numpy(vectors), k, self._which)

    def _random_vector(self) -> Tensor:
        return torch.from_numpy(self._rng.standard_normal((self._prober.dim, 1)))
