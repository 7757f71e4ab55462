"""Running averages of Kronecker factors, and solves with them. All parameters share each wait for the device."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curvext.kronecker._algebra import EigenBlock, _decompose, _outer

Spectrum = tuple[Tensor, Tensor | None]  # Eigenvalues, and eigenvectors unless the factor is a diagonal.


class Average(NamedTuple):
    """A parameter's running factors, and their decompositions."""

    factors: list[Tensor]
    updates: int
    spectra: list[Spectrum]

    def block(self, factor_damping: float) -> EigenBlock:
        """Return the product of the factors, each shifted by this fraction of its largest eigenvalue."""
        spectra, bases = zip(*self.spectra)
        if factor_damping:
            spectra = tuple(values + factor_damping * values.max() for values in spectra)
        return EigenBlock(bases, _outer(spectra))


def all_true(groups: Sequence[Sequence[Tensor]]) -> list[bool]:
    """Tell for each group of flags whether all are set, in one read."""
    flags = [flag for group in groups for flag in group]
    read = iter(torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else ())
    return [sum(next(read) for _ in group) == len(group) for group in groups]


def updated(averages: Mapping[str, Average], latest: Mapping[str, list[Tensor]], decay: float) -> dict[str, Average]:
    """Return new averages that take in the latest factors. Factors of another layout start a new average."""
    merged = {}
    for name, factors in latest.items():
        old, updates = averages.get(name), 1
        if old and [factor.shape for factor in old.factors] == [factor.shape for factor in factors]:
            updates += old.updates
            rate = (1 - decay) / (1 - decay**updates)  # The weights then add up to 1 from the start.
            factors = [before.to(now).lerp(now, rate) for before, now in zip(old.factors, factors)]
        merged[name] = factors, updates
    return {**averages, **decomposed(merged)}


def decomposed(running: Mapping[str, tuple[list[Tensor], int]]) -> dict[str, Average]:
    """Decompose all factors, and check them together. One that fails is tried again with care, or gets an error."""
    factors = [factor for each, _ in running.values() for factor in each]
    attempts = [_attempt(factor) for factor in factors]
    spectra = (
        spectrum if spectrum and is_sound else _decompose(factor, torch.finfo(torch.float32).eps ** 0.5)
        for factor, (spectrum, _), is_sound in zip(factors, attempts, all_true([flags for _, flags in attempts]))
    )
    return {name: Average(each, updates, [next(spectra) for _ in each]) for name, (each, updates) in running.items()}


def _attempt(factor: Tensor) -> tuple[Spectrum | None, list[Tensor]]:
    """Return what `_decompose` would, and its checks as flags on the device."""
    try:
        values, basis = (factor, None) if factor.ndim == 1 else torch.linalg.eigh(factor)
    except torch.linalg.LinAlgError:
        return None, []
    norm, eps = values.abs().max(), torch.finfo(factor.dtype).eps
    flags = [values.min() >= -(eps**0.5) * norm, (values if basis is None else basis).isfinite().all()]
    return (torch.where(values > (0 if basis is None else 4 * eps * norm), values, 0), basis), flags


def fits(factors: Sequence[Tensor], parameter: Tensor) -> bool:
    """Tell whether the factors are those of this parameter, alone or joined with a bias."""
    return math.prod(map(len, factors)) == parameter.numel() or bias_axis(factors, parameter) is not None


def bias_axis(factors: Sequence[Tensor], weight: Tensor) -> int | None:
    """Return along which axis of the weight, as a matrix, the factors have room for a bias."""
    if len(factors) != 2 or weight.ndim < 2:
        return None
    sides = len(weight), math.prod(weight.shape[1:])
    return {(1, 0): 0, (0, 1): 1}.get((len(factors[0]) - sides[0], len(factors[1]) - sides[1]))


def solve(
    average: Average, gradient: Tensor, of_bias: Tensor | None, damping: float, factor_damping: float
) -> tuple[Tensor, Tensor | None]:
    """Return (K + damping·I)⁻¹g for a weight, and for its bias if they share the block. None counts as zero."""
    block = average.block(factor_damping)
    if (axis := bias_axis(average.factors, gradient)) is None:
        return block.solve(gradient.flatten(), damping).view(gradient.shape), None
    matrix = gradient.flatten(1)
    border = matrix.new_zeros(matrix.shape[1 - axis]) if of_bias is None else of_bias
    joined = torch.cat([matrix, border.unsqueeze(axis)], axis)
    step, border = block.solve(joined.flatten(), damping).view(joined.shape).tensor_split([-1], axis)
    return step.reshape(gradient.shape), border.squeeze(axis)
