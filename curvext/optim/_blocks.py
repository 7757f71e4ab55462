"""Running averages of Kronecker factors, and solves with them. All parameters share each wait for the device."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from curvext.kronecker._algebra import EigenBlock
from curvext.kronecker._decomposition import Spectrum, decompose
from curvext.kronecker._factors import outer
from curvext.kronecker._scope import bias_axis, join_bias, split_bias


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
        return EigenBlock(bases, outer(spectra))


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
    spectra = iter(decompose([factor for each, _ in running.values() for factor in each]))
    return {name: Average(each, updates, [next(spectra) for _ in each]) for name, (each, updates) in running.items()}


def fits(factors: Sequence[Tensor], parameter: Tensor) -> bool:
    """Tell whether the factors are those of this parameter, alone or joined with a bias."""
    sizes = [len(factor) for factor in factors]
    return math.prod(sizes) == parameter.numel() or bias_axis(sizes, parameter) is not None


def solve(
    average: Average, gradient: Tensor, of_bias: Tensor | None, damping: float, factor_damping: float
) -> tuple[Tensor, Tensor | None]:
    """Return (K + damping·I)⁻¹g for a weight, and for its bias if they share the block. None counts as zero."""
    block = average.block(factor_damping)
    if (axis := bias_axis(block.eigenvalues.shape, gradient)) is None:
        return block.solve(gradient.flatten(), damping).view(gradient.shape), None
    matrix = gradient.flatten(1)
    border = matrix.new_zeros(matrix.shape[1 - axis]) if of_bias is None else of_bias
    joined = join_bias(matrix, border, axis)
    step, border = split_bias(block.solve(joined.flatten(), damping).view(joined.shape), axis)
    return step.reshape(gradient.shape), border
