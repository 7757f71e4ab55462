"""Solving with a symmetric matrix by MINRES (Paige and Saunders), which need not be definite.

SciPy's solvers work on the host. This one keeps its vectors on their device, and treats the rows of `[K, D]` as K
systems that share each pass over the data.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

_length = partial(torch.linalg.vector_norm, dim=1, keepdim=True)


class LinearSystem(NamedTuple):
    """The products with a symmetric matrix A, and with a positive definite approximation of its inverse."""

    multiply: Callable[[Tensor], Tensor]
    precondition: Callable[[Tensor], Tensor]

    def normalize(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the lengths in the preconditioner's norm, the unit rows, and those preconditioned."""
        images = self.precondition(rows)
        lengths = _dot(rows, images).clamp(min=0).sqrt()
        units = _ratio(rows, lengths)
        return lengths, units, units if images is rows else _ratio(images, lengths)


def solve(system: LinearSystem, rows: Tensor, start: Tensor | None, aim: float, limit: float, max_steps: int) -> Tensor:
    """Return x with ‖Ax − b‖ ≤ aim·‖b‖ for each row b, or ≤ limit·‖b‖ if rounding or `max_steps` allows no better."""
    scale = rows.abs().amax(1, keepdim=True)  # Squares of tiny gradients would underflow.
    rows = _ratio(rows, scale)
    lengths = _length(rows)

    def residual_of(solution: Tensor) -> Tensor:
        residual = rows - system.multiply(solution)
        if not residual.isfinite().all():
            raise RuntimeError(
                "A product with the operator is not finite. Check the loss, the data and the parameters."
            )
        return residual

    def error_of(residual: Tensor) -> float:
        return float(_ratio(_length(residual), lengths).max())

    solution = torch.zeros_like(rows) if start is None else _ratio(start, scale)
    residual = rows if start is None else residual_of(solution)
    steps, error, is_stuck = 0, error_of(residual), False
    # The recurrence drifts from the true residual, so each run ends with a product, and the next one corrects it.
    while error > aim and steps < max_steps and not is_stuck:
        correction, taken = _run(system, residual, aim / 2 * lengths, max_steps - steps)
        candidate, steps = solution + correction, steps + taken
        left = residual_of(candidate)
        is_better = system.normalize(left)[0] < system.normalize(residual)[0]
        solution, residual = torch.where(is_better, candidate, solution), torch.where(is_better, left, residual)
        before, error = error, error_of(residual)
        is_stuck = error > before / 2
    if error > limit:
        remedy = (
            "Raise `damping`, `tol` or `max_steps`, or pass truncate=True for the best iterate"
            if steps >= max_steps
            else "The damped matrix is singular to working precision. Raise `damping` or `tol`, or use float64"
        )
        raise RuntimeError(
            f"solve did not converge: after {steps} steps the relative residual is {error:.2g}, above {limit:.2g}. "
            f"{remedy}."
        )
    return solution * scale


def _run(system: LinearSystem, rows: Tensor, enough: Tensor, max_steps: int) -> tuple[Tensor, int]:
    """Iterate until each estimated residual is at most `enough`. Return the solutions and the number of steps."""
    remaining, basis, preconditioned = system.normalize(rows)
    residual, zeros, zero = rows, torch.zeros_like(rows), torch.zeros_like(remaining)
    solution = earlier_basis = direction = earlier_direction = zeros
    coupling, sine, cosine, earlier_sine, earlier_cosine = zero, zero, zero + 1, zero, zero + 1
    for step in range(max_steps):
        if not (is_open := _length(residual) > enough).any():
            return solution, step
        # Lanczos gives the next column of a tridiagonal matrix: coupling, diagonal, next_coupling.
        image = system.multiply(preconditioned) - coupling * earlier_basis
        diagonal = _dot(preconditioned, image)
        next_coupling, next_basis, next_preconditioned = system.normalize(image - diagonal * basis)
        # The last two Givens rotations act on that column, and a new one removes its lowest entry.
        far, near = earlier_sine * coupling, earlier_cosine * coupling
        near, diagonal = cosine * near + sine * diagonal, cosine * diagonal - sine * near
        pivot = (diagonal.square() + next_coupling.square()).sqrt()
        earlier_cosine, earlier_sine, cosine, sine = cosine, sine, _ratio(diagonal, pivot), _ratio(next_coupling, pivot)

        next_direction = _ratio(preconditioned - near * direction - far * earlier_direction, pivot)
        earlier_direction, direction = direction, next_direction
        solution = torch.where(is_open, solution + cosine * remaining * direction, solution)
        remaining = -sine * remaining
        residual = torch.where(is_open, sine.square() * residual + cosine * remaining * next_basis, residual)
        earlier_basis, basis, preconditioned, coupling = basis, next_basis, next_preconditioned, next_coupling
    return solution, max_steps


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with zero where a system has run out of directions."""
    return torch.where(denominator == 0, 0, numerator / denominator)
