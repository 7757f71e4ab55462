"""Solving with a symmetric matrix by MINRES (Paige and Saunders), which need not be definite.

SciPy's solvers work on the host. This one keeps its vectors on their device, and treats the rows of `[K, D]` as K
systems that share each pass over the data.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Multiply = Callable[[Tensor], Tensor]

_length = partial(torch.linalg.vector_norm, dim=1, keepdim=True)


def solve(multiply: Multiply, rows: Tensor, aim: float, limit: float, max_steps: int) -> Tensor:
    """Return x with ‖Ax − b‖ ≤ aim·‖b‖ for each row b, or ≤ limit·‖b‖ if rounding or `max_steps` allows no better."""
    scale = rows.abs().amax(1, keepdim=True)  # Squares of tiny gradients would underflow.
    rows = _ratio(rows, scale)
    lengths, solution, residual = _length(rows), torch.zeros_like(rows), rows
    steps, best = 0, 1.0
    # The recurrence drifts from the true residual, so each run ends with a product, and the next one corrects it.
    while best > aim and steps < max_steps:
        correction, taken = _run(multiply, residual, aim / 2 * lengths, max_steps - steps)
        candidate, steps = solution + correction, steps + taken
        residual = rows - multiply(candidate)
        error = float(_ratio(_length(residual), lengths).max())
        if not math.isfinite(error):
            raise RuntimeError(
                "A product with the operator is not finite. Check the loss, the data and the parameters."
            )
        is_stuck = error > best / 2
        if error < best:
            solution, best = candidate, error
        if is_stuck:
            break
    if best > limit:
        remedy = (
            "Raise `damping`, `tol` or `max_steps`"
            if steps >= max_steps
            else "The damped matrix is singular to working precision. Raise `damping` or `tol`, or use float64"
        )
        raise RuntimeError(
            f"solve did not converge: after {steps} steps the relative residual is {best:.2g}, above {limit:.2g}. "
            f"{remedy}."
        )
    return solution * scale


def _run(multiply: Multiply, rows: Tensor, enough: Tensor, max_steps: int) -> tuple[Tensor, int]:
    """Iterate until each estimated residual is at most `enough`. Return the solutions and the number of steps."""
    remaining = _length(rows)
    basis, zeros, zero = _ratio(rows, remaining), torch.zeros_like(rows), torch.zeros_like(remaining)
    solution = earlier_basis = direction = earlier_direction = zeros
    coupling, sine, cosine, earlier_sine, earlier_cosine = zero, zero, zero + 1, zero, zero + 1
    for step in range(max_steps):
        if not (is_open := remaining.abs() > enough).any():
            return solution, step
        # Lanczos gives the next column of a tridiagonal matrix: coupling, diagonal, next_coupling.
        image = multiply(basis) - coupling * earlier_basis
        diagonal = (basis * image).sum(1, keepdim=True)
        image = image - diagonal * basis
        next_coupling = _length(image)
        # The last two Givens rotations act on that column, and a new one removes its lowest entry.
        far, near = earlier_sine * coupling, earlier_cosine * coupling
        near, diagonal = cosine * near + sine * diagonal, cosine * diagonal - sine * near
        pivot = (diagonal.square() + next_coupling.square()).sqrt()
        earlier_cosine, earlier_sine, cosine, sine = cosine, sine, _ratio(diagonal, pivot), _ratio(next_coupling, pivot)

        earlier_direction, direction = direction, _ratio(basis - near * direction - far * earlier_direction, pivot)
        solution = torch.where(is_open, solution + cosine * remaining * direction, solution)
        remaining = torch.where(is_open, -sine * remaining, remaining)
        earlier_basis, basis, coupling = basis, _ratio(image, next_coupling), next_coupling
    return solution, max_steps


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with zero where a system has run out of directions."""
    return torch.where(denominator == 0, 0, numerator / denominator)
