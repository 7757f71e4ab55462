"""Eigendecompositions that tell a small eigenvalue from a zero, whatever the units of the features.

Rounding moves the entry (i, j) of a factor F by a fraction of √(FᵢᵢFⱼⱼ), not of ‖F‖. So the factor knows its small
eigenvalues far better than a solver of its own precision can find them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SLACK = torch.finfo(torch.float32).eps ** 0.5  # How far float32 may be from symmetric semi-definite, over the norm.
_EPS = torch.finfo(torch.float64).eps
_SMALL = 1e-8  # Below this fraction of the norm, even an eigenvalue from float64 has few digits.


class Spectrum(NamedTuple):
    values: Tensor
    basis: Tensor | None  # Eigenvectors, as columns. None for a diagonal.


def in_float64(tensor: Tensor) -> Tensor:
    """Cast it, on the host if its device lacks the type."""
    try:
        return tensor.double()
    except TypeError:
        return tensor.cpu().double()


def eigh(factor: Tensor) -> Spectrum:
    """Decompose a symmetric matrix in float64, without a check."""
    return Spectrum(factor, None) if factor.ndim == 1 else Spectrum(*torch.linalg.eigh(in_float64(factor)))


def decompose(factors: Sequence[Tensor], slack: float = SLACK) -> list[Spectrum]:
    """Decompose semi-definite factors, each in its own type. The checks of all share one wait for the device."""
    spectra = [eigh(factor.nan_to_num(0, 0, 0)) for factor in factors]
    checks = [_checks(factor, spectrum.values, slack) for factor, spectrum in zip(factors, spectra)]
    flags = torch.stack([each.to(checks[0].device) for each in checks]).tolist() if checks else []
    return [_finished(factor, spectrum, *each) for factor, spectrum, each in zip(factors, spectra, flags)]


def _checks(factor: Tensor, values: Tensor, slack: float) -> Tensor:
    """Tell whether it is finite, symmetric and semi-definite, and whether some features are tiny beside the others."""
    values, scales = values.to(factor), factor if factor.ndim == 1 else factor.diagonal()
    largest, norm = factor.abs().max(), values.abs().max()
    return torch.stack(
        [
            largest.isfinite(),
            (factor - factor.t()).max() <= slack * largest,
            values.min() >= -slack * norm,
            ((scales > 0) & (scales < _SMALL * norm)).any(),
        ]
    )


def _finished(
    factor: Tensor, spectrum: Spectrum, finite: bool, symmetric: bool, definite: bool, wide: bool
) -> Spectrum:
    (values, basis), name = spectrum, f"The factor of shape {list(factor.shape)}"
    if not finite:
        raise ValueError(f"{name} holds NaN or infinity. Check the loss and the data that it came from.")
    if not symmetric:
        raise ValueError(f"{name} is not symmetric, as solve, logdet and sample need. Pass (F + F.T) / 2.")
    if not definite:
        raise ValueError(
            f"{name} has the eigenvalue {values.min():.3g}, but solve, logdet and sample need semi-definite factors. "
            "Take them from a loss that is convex in the predictions."
        )
    if basis is None:
        return Spectrum(values.clamp(min=0), None)
    resolution = 4 * _EPS * values[-1]
    if wide:
        _refine(factor, values, basis)
        resolution = resolution * 16 * _SMALL
    basis = basis.to(factor)
    # Rounding scatters the zeros of a singular factor to both sides; a negative one could cancel the damping.
    noise = torch.maximum(_rounding(factor, basis), resolution.to(factor))
    values = values.to(factor)
    return Spectrum(torch.where(values > noise, values, 0), basis)


def _refine(factor: Tensor, values: Tensor, basis: Tensor) -> None:
    """Decompose again among the small eigenvalues, which the large ones no longer swamp. It works in place."""
    count = int((values < _SMALL * values[-1]).sum())
    span = basis[:, :count]
    values[:count], rotation = torch.linalg.eigh(span.T @ (in_float64(factor) @ span))
    basis[:, :count] = span @ rotation


def _rounding(factor: Tensor, basis: Tensor) -> Tensor:
    """Return how far rounding of the entries can have moved the eigenvalue of each column of `basis`.

    The errors of a row add up as a random walk, so they grow with the length of the rows of the correlation matrix.
    """
    scales = factor.diagonal().clamp(min=0)
    inverse = torch.where(scales > 0, scales.rsqrt(), 0)
    correlations = (factor * inverse * inverse[:, None]).clamp_(-1, 1)
    length = torch.linalg.vector_norm(correlations, dim=1).max()
    return 8 * torch.finfo(factor.dtype).eps * length * basis.square().mul_(scales[:, None]).sum(0)
